//! Empties the caches of one of the target's processes, and times its requests as the caches refill.
//!
//! A round is one eviction and the recovery after it. The pause in which the eviction runs is called a burst.
//! A canary, which is a pointer chase of our own, shows by its misses whether the eviction worked.

mod burst;
mod seize;

use super::subject::{Placement, RequestTrace, Subject, Traced};
use super::{Disturbance, bins};
use crate::capture::session::Session;
use crate::host::clock::now_ns;
use crate::model::units::parse_ranges;
use crate::model::{Batch, Experiment, Host, Method, Pid, Rejection, Round};
use crate::target::process;
use anyhow::Result;
use burst::{Burst, Evictor};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

/// The least data that an eviction reads by default. A guest's L3 may be advertised as smaller than it is, or
/// not at all.
const MIN_SWEEP_BYTES: u64 = 64 << 20;
/// The recovery is traced for about this many requests, within the two times below. A longer round gives a
/// steadier recovered cost to compare with, and leaves time for fewer rounds.
const REQUESTS_PER_ROUND: u64 = 400;
const SHORTEST_ROUND_NS: u64 = 50_000_000;
const LONGEST_ROUND_NS: u64 = 200_000_000;
/// A round of a target with little traffic is extended to this many requests, so that it has some to compare.
/// The time below limits the extension.
const SLOW_ROUND_REQUESTS: u64 = 40;
const LONGEST_SLOW_ROUND_NS: u64 = 1_000_000_000;
/// Stacks are sampled for about this many requests after an eviction, within the two times below. A longer
/// period gives more samples, but the later ones find the cache warm again.
const SAMPLED_REQUESTS: u64 = 12;
const SHORTEST_SAMPLING_NS: u64 = 1_500_000;
const LONGEST_SAMPLING_NS: u64 = 20_000_000;
/// Stacks are sampled this many times as long before an eviction as after it, since the warm state lasts. The
/// factor is a judgement: a larger one steadies the baseline, and leaves time for fewer rounds.
const WARM_SAMPLING_FACTOR: u64 = 3;

/// Sampling stacks spoils a round's times, so only one round in this many samples them.
const ROUNDS_PER_SAMPLED_ROUND: usize = 3;

/// The disturbance that takes cache from the target by eviction.
pub struct Evictions {
    evictor: Evictor,
    /// The groups of CPUs that are evicted together: each L3 domain, or one group of all CPUs.
    domains: Vec<Vec<u32>>,
    subject: Subject,
    rounds: usize,
    /// The largest share of the run for which the target may be paused, if only a few evictions are wanted.
    pause_share: Option<f64>,
    paused_ns: u64,
    longest_pause_ns: u64,
}

impl Evictions {
    /// The default for the data that an eviction reads: twice the largest L3.
    pub fn sweep_bytes(host: &Host) -> u64 {
        host.l3_domains.iter().map(|domain| 2 * domain.bytes).fold(MIN_SWEEP_BYTES, u64::max)
    }

    pub fn new(domains: Vec<Vec<u32>>, sweep_bytes: u64, latency_limit: Duration) -> Result<Evictions> {
        let evictor = Evictor::new(sweep_bytes as usize)?;
        let subject = Subject::new(latency_limit);
        Ok(Evictions {
            evictor,
            domains,
            subject,
            rounds: 0,
            pause_share: None,
            paused_ns: 0,
            longest_pause_ns: 0,
        })
    }

    /// Limits the pauses to this share of the run, and spends no round on sampling stacks.
    pub fn pausing_at_most(self, share: f64) -> Evictions {
        Evictions { pause_share: Some(share), longest_pause_ns: self.evictor.time_sweep_ns(), ..self }
    }

    /// The CPUs on which the thread may run within its present L3 domain, its own CPU first.
    fn cpus_to_evict(&self, placement: Placement) -> Vec<u32> {
        let allowed = process::status_field(placement.tid, "Cpus_allowed_list");
        let mut cpus = allowed.and_then(|list| parse_ranges(&list)).unwrap_or_default();
        let domain = self.domains.iter().find(|domain| domain.contains(&placement.cpu));
        cpus.retain(|cpu| *cpu != placement.cpu && domain.is_some_and(|domain| domain.contains(cpu)));
        cpus.insert(0, placement.cpu);
        cpus
    }

    /// How long to trace the recovery after a pause. It is at least three times the pause, so the target
    /// keeps three quarters of its CPUs' time.
    fn recovery_ns(&self, pause_ns: u64) -> u64 {
        let request_gap_ns = self.subject.request_gap_ns;
        let least_ns = (self.subject.request_gap_ns * SLOW_ROUND_REQUESTS).min(LONGEST_SLOW_ROUND_NS);
        (request_gap_ns * REQUESTS_PER_ROUND)
            .clamp(SHORTEST_ROUND_NS, LONGEST_ROUND_NS)
            .max(least_ns)
            .max(3 * pause_ns)
    }

    /// Runs one round. With `is_sampled` it samples stacks before and after the eviction, and times no
    /// request.
    fn evict(
        &mut self,
        session: &mut Session,
        pid: Pid,
        cpus: &[u32],
        is_sampled: bool,
        batch: &mut Batch,
    ) -> Result<()> {
        let sampling_ns =
            (self.subject.request_gap_ns * SAMPLED_REQUESTS).clamp(SHORTEST_SAMPLING_NS, LONGEST_SAMPLING_NS);
        let mut trace = RequestTrace::begin(session, pid);
        let samplers = &session.samplers;
        let evicting = session.programs.evicting();
        let timers: BTreeMap<_, _> =
            cpus.iter().filter_map(|&cpu| Some((cpu, samplers.fast_timer(cpu)?))).collect();
        let sample = |cpu: u32, sampling_ns: u64| -> Option<Range<u64>> {
            let timer = timers.get(&cpu).filter(|_| is_sampled)?;
            let start_ns = now_ns();
            timer.set_enabled(true);
            sleep(Duration::from_nanos(sampling_ns));
            timer.set_enabled(false);
            Some(start_ns..now_ns())
        };
        let warm_period = if is_sampled {
            seize::on_cpus(cpus, |cpu| sample(cpu, WARM_SAMPLING_FACTOR * sampling_ns))?.swap_remove(0)
        } else {
            None
        };
        evicting.store(1, SeqCst);
        let max_pause_ns = self.subject.latency.limit_ns.unwrap_or(u64::MAX);
        let outcome = self.evictor.burst(cpus, max_pause_ns, |cpu| {
            evicting.store(0, SeqCst);
            sample(cpu, sampling_ns)
        });
        evicting.store(0, SeqCst);
        let (burst, cold_period) = outcome?;
        self.subject.latency.pause_was_cut |= burst.was_cut;
        let burst_ns = burst.end_ns - burst.start_ns;
        self.paused_ns += burst_ns;
        self.longest_pause_ns = self.longest_pause_ns.max(burst_ns);
        trace.wait(session, self.recovery_ns(burst_ns));
        let mut traced = trace.end(session);
        self.subject.note_round(&traced, burst_ns);

        let rejected = rejection(&traced, &burst, cpus);
        traced.requests.retain(|request| cpus.contains(&request.cpu));
        let is_proven = rejected.is_none() && burst.canary.proves_eviction();
        if let Some((warm_period, cold_period)) = warm_period.zip(cold_period).filter(|_| is_proven) {
            batch.observations.extend([
                traced.sampled_period(session, false, warm_period),
                traced.sampled_period(session, true, cold_period),
            ]);
        }
        traced.requests.retain(|request| request.end_ns > burst.end_ns);
        let (interrupted, recovery) =
            bins::by_position(if is_sampled { &[] } else { &traced.requests }, burst.end_ns);
        let canary = burst.canary;
        let rung = Some(burst.rung);
        let threads = traced.serving_threads();
        batch.rounds.push(Round {
            burst_ns,
            rejected,
            canary,
            interrupted,
            recovery,
            untimed: is_sampled,
            threads,
            rung,
        });
        Ok(())
    }
}

/// Returns the reason to discard a round's measurements, if there is one.
fn rejection(traced: &Traced, burst: &Burst, cpus: &[u32]) -> Option<Rejection> {
    let sweep = burst.sweep_start_ns..burst.end_ns;
    let later_requests = || traced.requests.iter().filter(|request| request.start_ns >= burst.end_ns);
    // A thread that first served a request on another CPU can't be timed from the eviction, even if it comes
    // back.
    let first_on_evicted_cpu = later_requests().position(|request| cpus.contains(&request.cpu));
    let ran_elsewhere_first = |first: usize| {
        let tid = later_requests().nth(first).map(|request| request.tid);
        later_requests().take(first).any(|request| Some(request.tid) == tid)
    };
    if burst.was_cut {
        Some(Rejection::CutShort)
    } else if traced
        .ran_during_eviction
        .iter()
        .any(|(cpu, time_ns)| cpus.contains(cpu) && sweep.contains(time_ns))
    {
        Some(Rejection::TargetRan)
    } else if first_on_evicted_cpu.map_or(later_requests().next().is_some(), ran_elsewhere_first) {
        Some(Rejection::Moved)
    } else {
        traced.records_lost.then_some(Rejection::RecordsLost)
    }
}

impl Disturbance for Evictions {
    fn round(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()> {
        let Some(placement) = self.subject.locate(session)? else { return Ok(()) };
        self.rounds += 1;
        let is_sampled = self.pause_share.is_none() && self.rounds.is_multiple_of(ROUNDS_PER_SAMPLED_ROUND);
        self.evict(session, placement.pid, &self.cpus_to_evict(placement), is_sampled, batch)
    }

    /// Whether the pauses would stay within their share, even if the next were twice the longest so far.
    fn is_due(&self, elapsed_ns: u64) -> bool {
        let after_next_ns = (self.paused_ns + 2 * self.longest_pause_ns) as f64;
        self.pause_share.is_none_or(|share| after_next_ns <= share * elapsed_ns as f64)
    }

    fn describe(&self) -> Experiment {
        let sweep_bytes = self.evictor.sweep_bytes();
        let latency = self.subject.latency.clone();
        Experiment { sweep_bytes, latency, ..Experiment::new(Method::Evict) }
    }
}
