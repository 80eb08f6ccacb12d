//! Implements `doctor --self-test`: records a child process that runs planted workloads, whose counts are
//! known in advance, and checks that each event reads what it should.
//!
//! Each workload is recorded as a route of its own. `CHASE` is a pointer chase of `LOADS` loads that miss L3,
//! `LOOP` is `ROUNDS` iterations of a loop that touches no memory, and `TOUCH` faults in `FAULTS` new pages.

use crate::analysis::{Report, RouteCost};
use crate::capture::{EventOptions, Options, Recorder, RouteOptions, Step};
use crate::cost::metrics::MEMORY_STALLS;
use crate::host::planted::{CHASE, END, FAULTS, INSTRUCTIONS_PER_ROUND, LOADS, LOOP, ROUNDS, TOUCH};
use crate::model::units::{figure, percent};
use crate::model::{Event, EventId, EventUse, Host, Meta, Recording};
use crate::profiles::{Profiles, Proxy};
use crate::target::Selection;
use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use std::ops::RangeInclusive;
use std::time::Duration;

/// How long the workloads run: 16 windows, so that every counter gets turns and the user's wait is short.
pub const RUN_TIME: Duration = Duration::from_secs(4);
/// The interval at which the recorder closes its totals. Counters that do not fit the PMU together take turns
/// from one window to the next, so short windows give each of them several turns.
const WINDOW: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Fail,
    Unavailable,
}

#[derive(Serialize, JsonSchema)]
pub struct EventResult {
    pub event: String,
    pub usage: EventUse,
    pub source: Option<String>,
    pub verdict: Verdict,
    /// What the event read, and what it should read.
    #[serde(rename = "detail", serialize_with = "as_one_text")]
    #[schemars(with = "String")]
    pub lines: Vec<String>,
}

fn as_one_text<S: serde::Serializer>(lines: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&lines.join("; "))
}

/// The size of the pointer chase: eight times the largest L3, so that nearly every load misses, but kept
/// between 128 MiB and 1 GiB.
pub fn chase_bytes(host: &Host) -> u64 {
    host.l3_domains.iter().map(|domain| 8 * domain.bytes).fold(128 << 20, u64::max).min(1 << 30)
}

pub fn run(host: &Host, profiles: &Profiles) -> Result<Vec<EventResult>> {
    let recording = &record(host, profiles)?;
    let routes = Report::new(std::slice::from_ref(recording), profiles).recordings.remove(0).routes;
    let reading = |(index, event): (EventId, &Event)| {
        let (verdict, lines) = match &event.unavailable {
            Some(why) => (Verdict::Unavailable, vec![why.to_string()]),
            None => judge(&checks(index, recording, &routes)?),
        };
        Some(EventResult {
            event: event.name.clone(),
            usage: event.usage,
            source: event.source.clone(),
            verdict,
            lines,
        })
    };
    Ok(Event::with_ids(&recording.meta.events).filter_map(reading).collect())
}

fn record(host: &Host, profiles: &Profiles) -> Result<Recording> {
    let options = Options {
        selection: Selection::Command(vec![
            std::env::current_exe()?.into(),
            "planted-workload".into(),
            chase_bytes(host).to_string().into(),
        ]),
        wanted: EventOptions { count: vec!["page-faults".into()], ..EventOptions::default() },
        proxy: Some(Proxy::from_any(&[CHASE, LOOP, TOUCH], END)),
        routes: RouteOptions::plain(4),
        window: Some(WINDOW),
        ..Options::default()
    };
    let meta = Meta { host: host.clone(), ..Meta::fresh() };
    let mut recorder = Recorder::prepare(options, meta, None, Default::default(), profiles)?;
    let mut recording = Recording::default();
    recording.append(recorder.start()?)?;
    loop {
        match recorder.advance()? {
            Step::Waited => {}
            Step::Closed(batch) => recording.append(*batch)?,
            Step::Ended => return Ok(recording),
        }
    }
}

/// One figure that an event gave on the planted workloads, with the range in which it passes.
struct Check {
    what: &'static str,
    value: Option<f64>,
    expected: RangeInclusive<f64>,
    format: fn(f64) -> String,
}

fn amount_check(what: &'static str, value: Option<f64>, expected: RangeInclusive<f64>) -> Check {
    Check { what, value, expected, format: figure }
}

fn share_check(what: &'static str, value: Option<f64>, expected: RangeInclusive<f64>) -> Check {
    Check { what, value, expected, format: percent }
}

fn judge(checks: &[Check]) -> (Verdict, Vec<String>) {
    let passed = checks.iter().all(|check| check.value.is_some_and(|value| check.expected.contains(&value)));
    let line = |Check { what, value, expected, format }: &Check| {
        let value = value.map_or("nothing".into(), format);
        let low = format(*expected.start());
        let high = format(*expected.end());
        format!("{what}: {value} (should be {low} to {high})")
    };
    (if passed { Verdict::Pass } else { Verdict::Fail }, checks.iter().map(line).collect())
}

/// Returns the checks for an event, or `None` if no workload has a known answer for it.
///
/// The ranges are judgements. They are tight for exact counts, such as instructions and page faults, and wide
/// where the answer depends on the CPU, so that they catch a wrong event and pass any right one.
fn checks(event_id: EventId, recording: &Recording, routes: &[RouteCost]) -> Option<Vec<Check>> {
    let event = &recording.meta.events[event_id];
    let route = |name: &str| routes.iter().find(|route| route.route == name);
    let count_per = |name, units: f64| Some(route(name)?.net(&event.name)? / units);
    let sampled_total = |name| {
        let samples = recording
            .samples
            .iter()
            .filter(|sample| sample.event == event_id && recording.route_of(sample) == Some(name));
        samples.map(|sample| sample.period as f64).sum::<f64>()
    };
    let chase_share = Some(sampled_total(CHASE) / (sampled_total(CHASE) + sampled_total(LOOP)))
        .filter(|share| share.is_finite());
    let (loads, rounds) = (LOADS as f64, ROUNDS as f64);
    Some(match (event.usage, event.name.as_str()) {
        (EventUse::Counted, Event::CYCLES) => vec![
            amount_check("cycles a round of the loop", count_per(LOOP, rounds), 0.2..=4.0),
            amount_check("cycles a load of the chase", count_per(CHASE, loads), 80.0..=3000.0),
        ],
        (EventUse::Counted, Event::INSTRUCTIONS) => {
            vec![share_check(
                "share of the loop's instructions",
                count_per(LOOP, rounds * INSTRUCTIONS_PER_ROUND as f64),
                0.98..=1.02,
            )]
        }
        (EventUse::Counted, Event::L3_MISSES | "dram-fills" | "l2-misses") => vec![
            amount_check("misses a load of the chase", count_per(CHASE, loads), 0.6..=2.5),
            amount_check("misses in the loop, for each of those loads", count_per(LOOP, loads), 0.0..=0.05),
        ],
        (EventUse::Counted, "page-faults") => {
            vec![share_check("share of the pages touched", count_per(TOUCH, FAULTS as f64), 0.99..=1.01)]
        }
        (EventUse::Counted, name)
            if recording.meta.memory_stalls.as_ref()?.multiply.iter().any(|part| part == name) =>
        {
            let stalls = |name| route(name)?.ratios.get(&MEMORY_STALLS);
            vec![
                share_check("share of the chase stalled", stalls(CHASE), 0.5..=1.0),
                share_check("share of the loop stalled", stalls(LOOP), 0.0..=0.1),
            ]
        }
        (EventUse::Sampled, Event::CPU_TIME) => {
            let measured_ns = route(CHASE).map(|chase| chase.cpu_ns.mean * chase.requests as f64);
            vec![share_check(
                "share of the chase's CPU time",
                measured_ns.map(|measured_ns| sampled_total(CHASE) / measured_ns),
                0.8..=1.2,
            )]
        }
        (EventUse::Sampled, Event::L3_MISSES) => vec![
            share_check("share in the chase", chase_share, 0.9..=1.0),
            amount_check(
                "misses a load of the chase",
                route(CHASE).map(|chase| sampled_total(CHASE) / loads / chase.requests as f64),
                0.6..=2.5,
            ),
        ],
        (EventUse::Sampled, Event::MEM_LATENCY) => {
            let sources = route(CHASE).and_then(|chase| chase.mem_latency.as_ref());
            let dram = sources.and_then(|sources| sources.get("dram").or(sources.get("far-dram")));
            vec![
                share_check("share of the chase's loads from DRAM", dram.map(|dram| dram.share), 0.4..=1.0),
                amount_check("their median cycles", dram.map(|dram| dram.latency.p50), 100.0..=3000.0),
            ]
        }
        (EventUse::HostWide, _) => {
            let misses = recording.total(|window| window.l3.values().map(|l3| l3.misses).sum());
            vec![amount_check(
                "the host's misses a load of the chase",
                route(CHASE).map(|chase| misses / loads / chase.requests as f64),
                0.6..=1e4,
            )]
        }
        _ => return None,
    })
}
