//! Lays out what kept requests waiting: the causes of their blocked time, the upstream peers, and the stalls, in
//! which one request held its worker.

use super::cpu::describe_culprit;
use super::title_with_file;
use crate::analysis::{Group, RecordingReport, SlowPeer, StallReport, WorstStalls};
use crate::model::Blocker;
use crate::model::units::{count, nanoseconds, percent};
use crate::render::document::{Block, Table};
use crate::render::words::{ABSENT, or_absent, shorten};

/// The most stalls and peers in a table. The JSON has more.
const MAX_ROWS: usize = 12;

pub fn describe_stalls(
    WorstStalls { route, longest_ns, count, culprit, is_blocked }: &WorstStalls,
) -> String {
    let time = nanoseconds(*longest_ns as f64);
    let subject = match (route.as_deref().map(shorten), count) {
        (Some(route), 1) => format!("A request for {route} held its worker for {time}"),
        (Some(route), _) => format!("Requests for {route} hold their worker for up to {time}"),
        (None, 1) => format!("Work with no known route held a worker for {time}"),
        (None, _) => format!("Work with no known route holds workers for up to {time}"),
    };
    let wait = if *count == 1 { "waited" } else { "wait" };
    match (culprit.as_ref().map(describe_culprit), is_blocked) {
        (Some(place), true) => format!("{subject}, blocked in {place}, while others {wait}."),
        (Some(place), false) => format!("{subject} in {place}, while others {wait}."),
        (None, true) => format!("{subject} in a blocking call, while others {wait}."),
        (None, false) => {
            format!(
                "{subject}, with too few samples to say whether its code or a pause of the machine was the cause."
            )
        }
    }
}

pub fn describe_slow_peer(SlowPeer { peer, is_connecting, mean_ns, others_ns }: SlowPeer) -> String {
    let step = if is_connecting { "accept a connection" } else { "begin an answer" };
    let (time, others) = (nanoseconds(mean_ns), nanoseconds(others_ns));
    format!("The upstream peer {} takes {time} to {step}, against {others} for the others.", shorten(peer))
}

pub fn blockers_block(group: &Group) -> Block {
    let heading = |blocker| match blocker {
        Blocker::Connecting => "connecting",
        Blocker::Upstream => "upstream",
        Blocker::Client => "client",
        Blocker::Timer => "timer",
        Blocker::BlockingCall => "blocking call",
        Blocker::Task => "other task",
    };
    let mut table = Table::new(&["route"], &[&["mean"], &Blocker::ALL.map(heading)[..]].concat());
    for route in &group.routes {
        if let Some((split, shares)) = route.split.zip(route.blocked_on.as_ref()) {
            let shares = shares.values().copied().map(percent);
            table.push_named(&route.route, [nanoseconds(split.blocked_ns)].into_iter().chain(shares));
        }
    }
    Block::new(
        "What requests are blocked on",
        table,
        &["A blocking call holds the worker, so its other requests wait too."],
    )
}

pub fn peers_block(report: &RecordingReport) -> Block {
    let mut table = Table::new(&["peer"], &["answers", "to first byte", "connections", "to connect"]);
    for peer in report.peers.iter().take(MAX_ROWS) {
        let [first_byte, connecting] =
            [peer.first_byte_ns, peer.connecting_ns].map(|ns| or_absent(ns, nanoseconds));
        table.push_named(
            &peer.peer,
            [peer.answers.to_string(), first_byte, peer.connections.to_string(), connecting],
        );
    }
    Block::new(
        &title_with_file("Upstream peers", report),
        table,
        &["Times are means, and include the waits that timed out."],
    )
}

pub fn stalls_block(report: &RecordingReport) -> Block {
    let mut table = Table::new(&["route"], &["at", "thread", "held", "blocked", "delayed"]).and(&["in"]);
    for StallReport { route, seen_ns, tid, held_ns, blocked_ns, requests_delayed, culprit, .. } in
        report.stalls.iter().take(MAX_ROWS)
    {
        table.push([
            route.clone().unwrap_or(ABSENT.into()),
            format!("{:.1} s", *seen_ns as f64 / 1e9),
            tid.to_string(),
            nanoseconds(*held_ns as f64),
            nanoseconds(*blocked_ns as f64),
            or_absent(requests_delayed.map(f64::round), count),
            culprit.as_ref().map_or(ABSENT.into(), describe_culprit),
        ]);
    }
    let coverage = match report.stall_count {
        Some(all) => format!("The whole recording has {all}."),
        None => "Stalls were not watched for throughout, so there may be more.".into(),
    };
    let delay = "Delayed is the requests that a worker gets in that time. They wait half of it, on average.";
    Block::new(&title_with_file("Longest stalls", report), table, &[coverage, delay.into()])
}
