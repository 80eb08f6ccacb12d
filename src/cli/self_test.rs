//! `doctor --self-test`: records planted workloads as any target is recorded, and checks each event's reading.

use super::output::say;
use crate::analysis::{Report, RouteCost};
use crate::capture::{Options, Session, Wanted};
use crate::cost::metrics::MEMORY_STALLS;
use crate::host::planted::{self, CHASE, END, FAULTS, INSTRUCTIONS_PER_ROUND, LOADS, LOOP, ROUNDS, TOUCH};
use crate::host::{Machine, kernel};
use crate::model::units::{bytes, figure, percent};
use crate::model::{Batch, Event, EventUse, Host, Meta, Recording};
use crate::profiles::{Profiles, Proxy};
use crate::target::Selection;
use anyhow::{Result, anyhow};
use schemars::JsonSchema;
use serde::Serialize;
use std::ops::RangeInclusive;
use std::time::Duration;

const RUN_TIME: Duration = Duration::from_secs(4);
/// If more than this share of a host's CPU time is in use, the user is asked first.
const BUSY: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Fail,
    Unavailable,
}

#[derive(Serialize, JsonSchema)]
pub struct Reading {
    pub event: String,
    pub usage: EventUse,
    pub source: Option<String>,
    pub verdict: Verdict,
    /// What the event read, and what it should read.
    pub detail: String,
}

/// The child that is recorded.
#[derive(clap::Args)]
pub struct WorkloadArgs {
    bytes: usize,
}

pub fn workload(args: WorkloadArgs) -> Result<()> {
    Ok(planted::run(args.bytes.max(1 << 20), RUN_TIME)?)
}

pub fn run(host: &Host, yes: bool, profiles: &Profiles) -> Result<Vec<Reading>> {
    let machine = Machine::this();
    kernel::check_host(&machine)?;
    let size = host.l3_domains.iter().map(|domain| 8 * domain.bytes).fold(128 << 20, u64::max).min(1 << 30);
    let before = machine.cpu_ticks();
    std::thread::sleep(Duration::from_millis(300));
    let busy = machine
        .cpu_ticks()
        .zip(before)
        .is_some_and(|(now, then)| now.0.saturating_sub(then.0) as f64 > BUSY * (now.1 - then.1) as f64);
    say(&format!(
        "For {} seconds, the self-test reads {} at random on one CPU, which empties its L3.",
        RUN_TIME.as_secs(),
        bytes(size as f64)
    ));
    super::sensitivity::confirm(yes || !busy)?;

    let files = [(Default::default(), record(size, profiles)?)];
    let (routes, recording) = (Report::new(&files, profiles).recordings.remove(0).routes, &files[0].1);
    let reading = |(index, event): (u32, &Event)| {
        let (verdict, detail) = match &event.unavailable {
            Some(why) => (Verdict::Unavailable, why.clone()),
            None => judge(&checks(index, recording, &routes)?),
        };
        Some(Reading {
            event: event.name.clone(),
            usage: event.usage,
            source: event.source.clone(),
            verdict,
            detail,
        })
    };
    Ok((0..).zip(&recording.meta.events).filter_map(reading).collect())
}

fn record(size: u64, profiles: &Profiles) -> Result<Recording> {
    let options = Options {
        selection: Selection::Command(vec![
            std::env::current_exe()?.into(),
            "planted-workload".into(),
            size.to_string().into(),
        ]),
        wanted: Wanted { count: vec!["page-faults".into()], ..Wanted::default() },
        proxy: Some(Proxy::from_any(&[CHASE, LOOP, TOUCH], END)),
        max_routes: 4,
        ..Options::default()
    };
    let mut session = Session::prepare(options, &Machine::this().describe(profiles), profiles)?;
    session.start()?;
    let (mut recording, mut meta) = (Recording::default(), Meta::fresh());
    loop {
        let (end_ns, last) = (session.elapsed_ns() + 250_000_000, session.is_over());
        while !session.is_over() && session.elapsed_ns() < end_ns {
            session.wait(Duration::from_millis(50));
        }
        let batch = if last { session.finish() } else { session.close_window() };
        session.describe(&mut meta);
        recording.append(Batch { meta: Some(meta.clone()), ..batch }).map_err(|why| anyhow!(why))?;
        if last {
            return Ok(recording);
        }
    }
}

/// What is read, the reading, and the readings that are right.
type Check = (&'static str, Option<f64>, RangeInclusive<f64>);

fn judge(checks: &[Check]) -> (Verdict, String) {
    let passed = checks.iter().all(|(_, value, right)| value.is_some_and(|value| right.contains(&value)));
    let line = |(what, value, right): &Check| {
        let show = if what.starts_with("share") { percent } else { figure };
        format!(
            "{what}: {} (should be {} to {})",
            value.map_or("nothing".into(), show),
            show(*right.start()),
            show(*right.end())
        )
    };
    (
        if passed { Verdict::Pass } else { Verdict::Fail },
        checks.iter().map(line).collect::<Vec<_>>().join("; "),
    )
}

/// What an event must read, or `None` for an event that has no planted answer.
fn checks(index: u32, recording: &Recording, routes: &[RouteCost]) -> Option<Vec<Check>> {
    let event = &recording.meta.events[index as usize];
    let route = |name: &str| routes.iter().find(|route| route.route == name);
    let count = |name, units: f64| Some(route(name)?.net(&event.name)? / units);
    let weight = |name| {
        let samples =
            recording.samples.iter().filter(|s| s.event == index && recording.route_of(s) == Some(name));
        samples.map(|sample| sample.period as f64).sum::<f64>()
    };
    let in_chase = Some(weight(CHASE) / (weight(CHASE) + weight(LOOP))).filter(|share| share.is_finite());
    let (loads, rounds) = (LOADS as f64, ROUNDS as f64);
    Some(match (event.usage, event.name.as_str()) {
        (EventUse::Counted, Event::CYCLES) => vec![
            ("cycles a round of the loop", count(LOOP, rounds), 0.2..=4.0),
            ("cycles a load of the chase", count(CHASE, loads), 80.0..=3000.0),
        ],
        (EventUse::Counted, Event::INSTRUCTIONS) => {
            vec![(
                "share of the loop's instructions",
                count(LOOP, rounds * INSTRUCTIONS_PER_ROUND as f64),
                0.98..=1.02,
            )]
        }
        (EventUse::Counted, Event::L3_MISSES | "dram-fills" | "l2-misses") => vec![
            ("misses a load of the chase", count(CHASE, loads), 0.6..=2.5),
            ("misses in the loop, for each of those loads", count(LOOP, loads), 0.0..=0.05),
        ],
        (EventUse::Counted, "page-faults") => {
            vec![("share of the pages touched", count(TOUCH, FAULTS as f64), 0.99..=1.01)]
        }
        (EventUse::Counted, name)
            if recording.meta.memory_stalls.as_ref()?.multiply.iter().any(|part| part == name) =>
        {
            let stalls = |name| route(name)?.ratios.get(&MEMORY_STALLS);
            vec![
                ("share of the chase stalled", stalls(CHASE), 0.5..=1.0),
                ("share of the loop stalled", stalls(LOOP), 0.0..=0.1),
            ]
        }
        (EventUse::Sampled, Event::CPU_TIME) => {
            let charged = route(CHASE).map(|chase| chase.cpu_ns.mean * chase.requests as f64);
            vec![("share of the chase's CPU time", charged.map(|charged| weight(CHASE) / charged), 0.8..=1.2)]
        }
        (EventUse::Sampled, Event::L3_MISSES) => vec![
            ("share in the chase", in_chase, 0.9..=1.0),
            (
                "misses a load of the chase",
                route(CHASE).map(|chase| weight(CHASE) / loads / chase.requests as f64),
                0.6..=2.5,
            ),
        ],
        (EventUse::Sampled, Event::MEM_LATENCY) => {
            let sources = route(CHASE).and_then(|chase| chase.mem_latency.as_ref());
            let dram = sources.and_then(|sources| sources.get("dram").or(sources.get("far-dram")));
            vec![
                ("share of the chase's loads from DRAM", dram.map(|dram| dram.share), 0.4..=1.0),
                ("their median cycles", dram.map(|dram| dram.latency.p50), 100.0..=3000.0),
            ]
        }
        (EventUse::HostWide, _) => {
            let misses = recording.total(|window| window.l3.values().map(|l3| l3.misses).sum());
            vec![(
                "the host's misses a load of the chase",
                route(CHASE).map(|chase| misses / loads / chase.requests as f64),
                0.6..=1e4,
            )]
        }
        _ => return None,
    })
}
