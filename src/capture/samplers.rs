//! Opens and controls the per-CPU perf events whose overflows run the BPF sampling program.
//!
//! Under an overhead budget, the request probes are attached only for short periods called bursts. The
//! CPU-time timer may run faster during a burst, and all sampling may be slowed to save budget.

use super::counters::open_group;
use super::perf::{self, CounterValue, PerfEvent};
use super::plan::{Plan, Rate, Sampler};
use super::programs::{Programs, types};
use crate::host::Machine;
use crate::model::units::percent;
use crate::model::{Event, EventId, EventUse, Unsupported};
use anyhow::Result;
use libbpf_rs::{Link, PerfEventOpts};
use std::os::fd::{BorrowedFd, IntoRawFd};

/// The timer's period during a burst. For some proxies a sample can be tied to its request only during a
/// burst, so even the shortest burst, of 15 ms, must bring several samples.
const BURST_PERIOD_NS: u64 = 2_000_000;
/// Throttling is reported if at least this many samples were expected, and less than this share of them came.
/// Both are round figures, which keep a few stray samples from raising the caveat.
const MIN_EXPECTED_SAMPLES: u64 = 100;
const MIN_ARRIVED_SHARE: f64 = 0.9;
/// An event that ran for less than this share of the time is reported as multiplexed. It is a round figure: a
/// shortfall of under 1% changes the totals too little to mention.
const MIN_RUNNING_SHARE: f64 = 0.99;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A sampler that runs throughout the recording.
    Steady,
    /// The faster timer that replaces the steady CPU-time timer during a burst.
    Burst,
    /// The fast timer that a cache experiment switches on when it needs to.
    Experiment,
}

struct OpenSampler {
    plan: Sampler,
    role: Role,
    /// For each CPU, a group whose last event samples.
    groups: Vec<Vec<PerfEvent>>,
    _links: Vec<Link>,
}

pub struct Samplers {
    all: Vec<OpenSampler>,
    cpus: Vec<u32>,
    /// The factor by which sampling is slower than planned.
    slowdown: u64,
    was_slowed: bool,
    /// The kernel's limit on samples a second, as it was before any was taken.
    max_rate_at_start: Option<u64>,
}

impl Samplers {
    /// Opens the samplers, disabled. A sample names its event by the event's index, which is below
    /// `MAX_SAMPLERS`.
    pub fn open(plan: &Plan, programs: &Programs, cpus: &[u32], with_burst_timer: bool) -> Result<Samplers> {
        let open = |sampler: &Sampler, role: Role| -> Result<OpenSampler> {
            let name = &plan.events[sampler.event].name;
            let (mut groups, mut _links) = (Vec::new(), Vec::new());
            for &cpu in cpus {
                let refused = |e| perf::explain(&e).within(&format!("can't sample {name} on CPU {cpu}"));
                let group = open_group(&sampler.attrs(), cpu).map_err(refused)?;
                // SAFETY: `group` keeps the descriptor open. The link closes the one that it is given, so it
                // gets a copy.
                let copy =
                    unsafe { BorrowedFd::borrow_raw(group[group.len() - 1].fd()) }.try_clone_to_owned();
                let options = PerfEventOpts { cookie: sampler.event.0.into(), ..PerfEventOpts::default() };
                let program = &programs.skeleton.progs.cl_sample;
                _links.push(
                    program.attach_perf_event_with_opts(copy.map_err(refused)?.into_raw_fd(), options)?,
                );
                group[0].set_enabled(false);
                groups.push(group);
            }
            Ok(OpenSampler { plan: sampler.clone(), role, groups, _links })
        };
        let role = |sampler: &Sampler| match plan.events[sampler.event].usage {
            EventUse::Experiment => Role::Experiment,
            _ => Role::Steady,
        };
        let mut all =
            plan.samplers.iter().map(|sampler| open(sampler, role(sampler))).collect::<Result<Vec<_>>>()?;
        if with_burst_timer {
            all.push(open(
                &Sampler { rate: Rate::Period(BURST_PERIOD_NS), ..plan.samplers[0].clone() },
                Role::Burst,
            )?);
        }
        Ok(Samplers {
            all,
            cpus: cpus.into(),
            slowdown: 1,
            was_slowed: false,
            max_rate_at_start: max_sample_rate(),
        })
    }

    fn set_enabled_where(&self, wanted: impl Fn(&OpenSampler) -> bool, on: bool) {
        self.all
            .iter()
            .filter(|sampler| wanted(sampler))
            .flat_map(|sampler| &sampler.groups)
            .for_each(|group| group[0].set_enabled(on));
    }

    /// Enables the steady samplers, or disables every sampler.
    pub fn set_enabled(&self, enabled: bool) {
        self.set_enabled_where(|sampler| sampler.role == Role::Steady || !enabled, enabled);
    }

    /// Switches between the steady timer and the burst's. A timer that is switched off keeps the rest of its
    /// period, so no time is lost between the two.
    pub fn set_bursting(&self, on: bool) {
        if self.all.iter().any(|sampler| sampler.role == Role::Burst) {
            self.set_enabled_where(
                |sampler| sampler.role == Role::Steady && sampler.plan.event == EventId::CPU_TIME,
                !on,
            );
            self.set_enabled_where(|sampler| sampler.role == Role::Burst, on);
        }
    }

    /// Makes the timer and the hardware's events sample this many times less often than was planned.
    pub fn slow_down(&mut self, slowdown: u64) {
        if std::mem::replace(&mut self.slowdown, slowdown) == slowdown {
            return;
        }
        self.was_slowed = true;
        for sampler in self.all.iter().filter(|sampler| sampler.role == Role::Steady) {
            let period = match sampler.plan.rate {
                _ if sampler.plan.event == EventId::CPU_TIME => self.timer_period_ns(),
                _ if sampler.plan.encoding.is_software() => continue,
                Rate::Frequency(hz) => (hz / slowdown).max(1),
                Rate::Period(period) => period * slowdown,
            };
            sampler.groups.iter().filter_map(|group| group.last()).for_each(|event| event.set_period(period));
        }
    }

    fn timer_period_ns(&self) -> u64 {
        self.slowdown
            * match self.all[0].plan.rate {
                Rate::Frequency(hz) => 1_000_000_000 / hz,
                Rate::Period(ns) => ns,
            }
    }

    /// A sample's real period. The kernel's timer goes on reporting the period that it was opened with.
    pub fn true_period(&self, event: EventId, reported: u64) -> u64 {
        if event == EventId::CPU_TIME && self.slowdown > 1 && reported != BURST_PERIOD_NS {
            self.timer_period_ns()
        } else {
            reported
        }
    }

    /// The experiment's fast timer on one CPU.
    pub fn fast_timer(&self, cpu: u32) -> Option<&PerfEvent> {
        let sampler = self.all.iter().find(|sampler| sampler.role == Role::Experiment)?;
        Some(&sampler.groups[self.cpus.iter().position(|&open| open == cpu)?][0])
    }

    /// Adds a caveat to each hardware event that was throttled or multiplexed, and marks as unavailable each
    /// that gave no samples.
    pub fn note_event_faults(&self, programs: &Programs, events: &mut [Event]) {
        for sampler in self.all.iter().filter(|sampler| !sampler.plan.encoding.is_software()) {
            let readings: Vec<_> = sampler.groups.iter().filter_map(|group| group.last()?.read()).collect();
            let overflows = programs.tally(types::tally::TALLY_OVERFLOWS.0 + sampler.plan.event.0);
            let event = &mut events[sampler.plan.event];
            // IBS and the load-latency event, which has its threshold in `config1`, do not interrupt once for
            // each period of their count.
            if !self.was_slowed && !sampler.plan.encoding.ibs && sampler.plan.encoding.config[1] == 0 {
                event.caveats.extend(throttling_caveat(&readings, overflows, sampler.plan.rate));
            }
            event.caveats.extend(lowered_limit_caveat(self.max_rate_at_start, max_sample_rate()));
            match diagnose(&readings, overflows, sampler.plan.rate) {
                Ok(caveat) => event.caveats.extend(caveat),
                Err(why) => event.unavailable = Some(why),
            }
        }
    }
}

fn max_sample_rate() -> Option<u64> {
    Machine::this().read("proc/sys/kernel/perf_event_max_sample_rate")?.trim().parse().ok()
}

/// The kernel lowers its limit when sampling interrupts take long, and never raises it again.
fn lowered_limit_caveat(before: Option<u64>, after: Option<u64>) -> Option<String> {
    let (before, after) = before.zip(after).filter(|(before, after)| after < before)?;
    Some(format!(
        "the kernel lowered its limit to {after} samples a second, for every profiler; undo it with `sysctl kernel.perf_event_max_sample_rate={before}`"
    ))
}

/// Returns a caveat if too few samples came for the event's count. The kernel throttles an event that
/// interrupts too often, and then the samples' weights add up to too little.
fn throttling_caveat(readings: &[CounterValue], overflows: u64, rate: Rate) -> Option<String> {
    let Rate::Period(period) = rate else { return None };
    let expected: u64 = readings.iter().map(|reading| reading.value / period).sum();
    let share = overflows as f64 / expected as f64;
    (expected >= MIN_EXPECTED_SAMPLES && share < MIN_ARRIVED_SHARE)
        .then(|| format!("only {} of its samples arrived, so totals are low; raise -c", percent(share)))
}

/// Returns why an event gave no samples, or else a caveat if the event was multiplexed.
fn diagnose(readings: &[CounterValue], overflows: u64, rate: Rate) -> Result<Option<String>, Unsupported> {
    let sum =
        |field: fn(&CounterValue) -> u64| readings.iter().map(|reading| field(reading) as f64).sum::<f64>();
    let share = sum(|reading| reading.running_ns) / sum(|reading| reading.enabled_ns).max(1.0);
    let period = if let Rate::Period(period) = rate { period } else { 1 };
    match overflows {
        0 if share == 0.0 => Err(perf::counters_are_taken()),
        0 if sum(|reading| reading.value) == 0.0 => Err(perf::pmu_is_silent()),
        0 if readings.iter().any(|reading| reading.value / 2 > period) => {
            Err(Unsupported::because("the PMU counts it and never interrupts"))
        }
        0 => Err(Unsupported::new("it was too rare for one sample", "lower the period with -c")),
        _ => Ok((share < MIN_RUNNING_SHARE)
            .then(|| format!("multiplexed: it was sampled {} of the time", percent(share)))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_that_never_arrived_are_reported() {
        let missing = |overflows| {
            throttling_caveat(
                &[CounterValue { value: 200_000, ..CounterValue::default() }],
                overflows,
                Rate::Period(1000),
            )
        };
        assert!(missing(50).unwrap().contains("25.0%") && missing(199).is_none());
    }

    #[test]
    fn a_lowered_limit_is_reported_with_its_remedy() {
        assert!(lowered_limit_caveat(Some(100_000), Some(79_750)).unwrap().ends_with("rate=100000`"));
        assert_eq!(lowered_limit_caveat(Some(100_000), Some(100_000)), None);
    }

    #[test]
    fn a_sampler_that_did_not_work_says_how() {
        let verdict = |value, running_ns, overflows| {
            let found = diagnose(
                &[CounterValue { value, enabled_ns: 100, running_ns }],
                overflows,
                Rate::Period(1000),
            );
            found.map_or_else(String::from, Option::unwrap_or_default)
        };
        assert!(verdict(0, 0, 0).contains("taken"));
        assert!(verdict(0, 100, 0).contains("counted nothing"));
        assert!(verdict(9000, 100, 0).contains("never interrupts"));
        assert!(verdict(900, 100, 0).contains("too rare"));
        assert!(verdict(9000, 40, 9).contains("40.0% of the time"));
        assert_eq!(verdict(9000, 100, 9), "");
    }
}
