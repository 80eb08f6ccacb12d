//! Reports what a recording measured, what it lost, and where the CPU time of the target (the profiled
//! program) went.

use super::breakdown::{Classifier, Work};
use super::statistics::ratio;
use crate::model::{Budget, Event, EventUse, Loss, LuaMode, Quantity, Recording, Sample, Totals};
use crate::profiles::Profiles;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EventStatus {
    Measured,
    Unavailable,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct EventReport {
    pub name: String,
    /// An event is measured if either its sampling or its counting was.
    pub status: EventStatus,
    /// Why the event is unavailable, if it is.
    pub reason: Option<String>,
    /// The event that was really opened, as perf spells it.
    pub source: Option<String>,
    pub samples: u64,
    /// The number of the event's samples that were dropped.
    pub lost: u64,
    /// The ways in which the event was successfully measured, such as sampling and counting.
    pub uses: Vec<EventUse>,
    pub caveats: Vec<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Stacks {
    /// The share of the sampled stacks that reach their thread's entry point. It is null with no samples, and
    /// for a recording imported from another tool.
    pub complete: Option<f64>,
    /// The incomplete stacks, by the reason for which they end early.
    pub cut: Vec<Lost>,
}

/// One way in which data was lost or a stack was cut short, and how often it happened.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Lost {
    pub name: String,
    pub count: u64,
    pub meaning: &'static str,
    /// Whether a brief report may leave this out. Every recording loses some requests, because its probes come
    /// and go among those in flight, and a few discarded counts change no figure.
    #[serde(skip)]
    pub is_routine: bool,
}

/// Where CPU time went during a recording, in nanoseconds.
#[derive(Debug, Serialize, JsonSchema)]
pub struct CpuAccount {
    /// The target's CPU time, by the scheduler's count.
    pub target_ns: Option<f64>,
    /// The time charged to measured requests, probes included.
    pub requests_ns: Option<f64>,
    /// The time that was spent while the probes were live, and charged to no request.
    pub unattributed_ns: Option<f64>,
    /// The share of the target's sampled CPU time that went on TLS handshakes, which no request is charged
    /// for.
    pub handshake_share: Option<f64>,
    pub probe_hits: u64,
    /// The CPU time that the probe hits cost.
    pub probe_ns: f64,
    /// The time in the profiler's BPF sampling program, without the interrupts that ran it.
    pub sampling_ns: Option<f64>,
    /// The CPU time of the profiler's own process.
    pub own_ns: Option<f64>,
    /// The time of sampling interrupts, on every CPU that was not idle.
    pub interrupts_ns: Option<f64>,
    /// The time in the profiler's BPF programs that run on the whole host's context switches and socket calls.
    pub switches_ns: Option<f64>,
    /// The CPU time that attaching and detaching the probes took from the target.
    pub attaching_ns: Option<f64>,
    /// All that the profiler cost, over what the target would have used without it.
    pub overhead: Option<f64>,
    /// The profiler's own CPU time before the recording began. `overhead` leaves it out.
    pub startup_ns: Option<u64>,
    /// The limit on overhead that the recording ran under. It is null if every request was probed.
    pub budget: Option<Budget>,
}

/// Reports on each event once, even if it was both sampled and counted.
pub fn events(recording: &Recording, totals: &Totals) -> Vec<EventReport> {
    let mut reports: Vec<EventReport> = Vec::new();
    for event in &recording.meta.events {
        if reports.iter().all(|report| report.name != event.name) {
            reports.push(event_report(recording, totals, &event.name));
        }
    }
    reports
}

fn event_report(recording: &Recording, totals: &Totals, name: &str) -> EventReport {
    let named = || Event::with_ids(&recording.meta.events).filter(|(_, event)| event.name == name);
    let (working, failed): (Vec<&Event>, Vec<_>) =
        named().map(|(_, event)| event).partition(|event| event.unavailable.is_none());
    let mut caveats: Vec<String> = Vec::new();
    for caveat in working.iter().flat_map(|event| &event.caveats) {
        if !caveats.contains(caveat) {
            caveats.push(caveat.clone());
        }
    }
    for event in failed.iter().filter(|_| !working.is_empty()) {
        let verb = if event.usage == EventUse::Sampled { "sampled" } else { "counted" };
        caveats.extend(event.unavailable.iter().map(|why| format!("not {verb}: {why}")));
    }
    let samples = |index| {
        recording.samples.iter().filter(|sample| sample.event == index).map(Sample::count).sum::<u64>()
    };
    EventReport {
        name: name.into(),
        status: if working.is_empty() { EventStatus::Unavailable } else { EventStatus::Measured },
        reason: failed
            .first()
            .filter(|_| working.is_empty())
            .and_then(|event| event.unavailable.clone().map(String::from)),
        source: working.last().and_then(|event| event.source.clone()),
        samples: named().map(|(index, _)| samples(index)).sum(),
        lost: totals.dropped_samples.get(name).copied().unwrap_or(0),
        uses: working
            .iter()
            .enumerate()
            .filter(|(at, event)| working[..*at].iter().all(|other| other.usage != event.usage))
            .map(|(_, event)| event.usage)
            .collect(),
        caveats,
    }
}

/// Counts the samples whose stacks were unwound completely, and those that were cut short.
pub fn stacks(recording: &Recording) -> Stacks {
    let mut cuts = BTreeMap::new();
    for (cut, sample) in
        recording.samples.iter().filter_map(|sample| Some((recording.stacks[sample.stack].cut?, sample)))
    {
        *cuts.entry((cut.name(), cut.meaning())).or_insert(0) += sample.count();
    }
    let all = recording.samples.iter().map(Sample::count).sum::<u64>() as f64;
    Stacks {
        complete: ratio(all - cuts.values().sum::<u64>() as f64, all)
            .filter(|_| recording.meta.imported.is_none()),
        cut: cuts
            .into_iter()
            .map(|((name, meaning), count)| Lost { name, count, meaning, is_routine: false })
            .collect(),
    }
}

/// The share of all CPU-time samples in each of LuaJIT's modes. None if no sample was in Lua.
pub fn lua_modes(recording: &Recording) -> Option<BTreeMap<LuaMode, f64>> {
    let mut shares = BTreeMap::new();
    let all = recording.cpu_samples().map(Sample::count).sum::<u64>() as f64;
    for (mode, sample) in recording.cpu_samples().filter_map(|sample| Some((sample.lua?, sample))) {
        *shares.entry(mode).or_default() += sample.count() as f64 / all;
    }
    Some(shares).filter(|shares| !shares.is_empty())
}

/// The share of the sampled CPU time that went on TLS handshakes.
fn handshake_share(recording: &Recording, profiles: &Profiles) -> Option<f64> {
    let (classifier, samples) = (Classifier::new(profiles), recording.distinct_cpu_samples());
    let is_handshake = |sample: &&Sample| classifier.work_of(recording, sample) == Some(Work::Handshakes);
    ratio(
        samples.iter().filter(is_handshake).fold(0.0, |ns, sample| ns + sample.period as f64),
        samples.iter().map(|sample| sample.period as f64).sum(),
    )
}

pub fn losses(totals: &Totals) -> Vec<Lost> {
    /// With this many requests for each discarded count, no figure moves in the three digits that are shown.
    const REQUESTS_FOR_A_DISCARD: u64 = 1000;
    let requests =
        totals.routes.values().fold(0, |all: u64, route| all.saturating_add(route.times.cpu_ns.count()));
    totals
        .losses
        .iter()
        .map(|(loss, &count)| Lost {
            name: loss.name(),
            count,
            meaning: loss.meaning(),
            is_routine: matches!(loss, Loss::NoStart | Loss::NoEnd)
                || *loss == Loss::CounterDiscarded && count <= requests / REQUESTS_FOR_A_DISCARD,
        })
        .collect()
}

pub fn cpu_account(recording: &Recording, totals: &Totals, profiles: &Profiles) -> CpuAccount {
    let (meta, quantities) = (&recording.meta, &totals.quantities);
    let charged_ns = totals.routes.values().fold(0.0, |all, route| all + route.times.cpu_ns.sum() as f64);
    let requests_ns =
        (meta.proxy.is_some() && quantities.get(Quantity::Duration).is_some()).then_some(charged_ns);
    let probed_ns = quantities.get(Quantity::ProbedTargetCpu);
    CpuAccount {
        target_ns: quantities.get(Quantity::TargetCpu),
        requests_ns,
        unattributed_ns: probed_ns.zip(requests_ns).map(|(probed, charged)| (probed - charged).max(0.0)),
        handshake_share: handshake_share(recording, profiles),
        probe_hits: quantities.get_or_zero(Quantity::ProbeHits) as u64,
        probe_ns: quantities.get_or_zero(Quantity::Probes),
        sampling_ns: meta.imported.is_none().then(|| quantities.get_or_zero(Quantity::Sampling)),
        own_ns: quantities.get(Quantity::OwnCpu),
        interrupts_ns: quantities.get(Quantity::Interrupts),
        switches_ns: quantities.get(Quantity::Switches),
        attaching_ns: quantities.get(Quantity::Attaching),
        overhead: quantities.overhead_share(),
        startup_ns: meta.startup_cpu_ns,
        budget: meta.budget,
    }
}
