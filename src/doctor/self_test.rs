//! `doctor --self-test`: records planted workloads as any target is recorded, and checks each event's reading.

use crate::analysis::{Report, RouteCost};
use crate::capture::{Options, Recorder, RouteOptions, Step, Wanted};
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

pub const RUN_TIME: Duration = Duration::from_secs(4);
/// Counters take turns from one window to the next, so short windows give each of them several turns.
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

/// The size of the pointer chase, which is far beyond the host's L3.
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
        wanted: Wanted { count: vec!["page-faults".into()], ..Wanted::default() },
        proxy: Some(Proxy::from_any(&[CHASE, LOOP, TOUCH], END)),
        routes: RouteOptions { max_routes: 4, ..RouteOptions::default() },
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

/// One figure that an event gave on the planted workloads, with the range in which it is right.
struct Check {
    what: &'static str,
    value: Option<f64>,
    right: RangeInclusive<f64>,
    format: fn(f64) -> String,
}

fn amount(what: &'static str, value: Option<f64>, right: RangeInclusive<f64>) -> Check {
    Check { what, value, right, format: figure }
}

fn share(what: &'static str, value: Option<f64>, right: RangeInclusive<f64>) -> Check {
    Check { what, value, right, format: percent }
}

fn judge(checks: &[Check]) -> (Verdict, Vec<String>) {
    let passed = checks.iter().all(|check| check.value.is_some_and(|value| check.right.contains(&value)));
    let line = |Check { what, value, right, format }: &Check| {
        let value = value.map_or("nothing".into(), format);
        let low = format(*right.start());
        let high = format(*right.end());
        format!("{what}: {value} (should be {low} to {high})")
    };
    (if passed { Verdict::Pass } else { Verdict::Fail }, checks.iter().map(line).collect())
}

/// What an event must read, or `None` for an event that has no planted answer.
fn checks(index: EventId, recording: &Recording, routes: &[RouteCost]) -> Option<Vec<Check>> {
    let event = &recording.meta.events[index];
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
            amount("cycles a round of the loop", count(LOOP, rounds), 0.2..=4.0),
            amount("cycles a load of the chase", count(CHASE, loads), 80.0..=3000.0),
        ],
        (EventUse::Counted, Event::INSTRUCTIONS) => {
            vec![share(
                "share of the loop's instructions",
                count(LOOP, rounds * INSTRUCTIONS_PER_ROUND as f64),
                0.98..=1.02,
            )]
        }
        (EventUse::Counted, Event::L3_MISSES | "dram-fills" | "l2-misses") => vec![
            amount("misses a load of the chase", count(CHASE, loads), 0.6..=2.5),
            amount("misses in the loop, for each of those loads", count(LOOP, loads), 0.0..=0.05),
        ],
        (EventUse::Counted, "page-faults") => {
            vec![share("share of the pages touched", count(TOUCH, FAULTS as f64), 0.99..=1.01)]
        }
        (EventUse::Counted, name)
            if recording.meta.memory_stalls.as_ref()?.multiply.iter().any(|part| part == name) =>
        {
            let stalls = |name| route(name)?.ratios.get(&MEMORY_STALLS);
            vec![
                share("share of the chase stalled", stalls(CHASE), 0.5..=1.0),
                share("share of the loop stalled", stalls(LOOP), 0.0..=0.1),
            ]
        }
        (EventUse::Sampled, Event::CPU_TIME) => {
            let charged = route(CHASE).map(|chase| chase.cpu_ns.mean * chase.requests as f64);
            vec![share(
                "share of the chase's CPU time",
                charged.map(|charged| weight(CHASE) / charged),
                0.8..=1.2,
            )]
        }
        (EventUse::Sampled, Event::L3_MISSES) => vec![
            share("share in the chase", in_chase, 0.9..=1.0),
            amount(
                "misses a load of the chase",
                route(CHASE).map(|chase| weight(CHASE) / loads / chase.requests as f64),
                0.6..=2.5,
            ),
        ],
        (EventUse::Sampled, Event::MEM_LATENCY) => {
            let sources = route(CHASE).and_then(|chase| chase.mem_latency.as_ref());
            let dram = sources.and_then(|sources| sources.get("dram").or(sources.get("far-dram")));
            vec![
                share("share of the chase's loads from DRAM", dram.map(|dram| dram.share), 0.4..=1.0),
                amount("their median cycles", dram.map(|dram| dram.latency.p50), 100.0..=3000.0),
            ]
        }
        (EventUse::HostWide, _) => {
            let misses = recording.total(|window| window.l3.values().map(|l3| l3.misses).sum());
            vec![amount(
                "the host's misses a load of the chase",
                route(CHASE).map(|chase| misses / loads / chase.requests as f64),
                0.6..=1e4,
            )]
        }
        _ => return None,
    })
}
