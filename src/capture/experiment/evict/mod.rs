//! Empties the target's caches, and watches its requests get cheap again.

mod burst;
mod seize;

use super::subject::{Place, RequestTrace, Seen, Subject};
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

const MIN_SWEEP_BYTES: u64 = 64 << 20;
/// A round lasts for about this many requests, within these times.
const REQUESTS_PER_ROUND: u64 = 400;
const SHORTEST_ROUND_NS: u64 = 50_000_000;
const LONGEST_ROUND_NS: u64 = 200_000_000;
/// A slow target gets longer, for up to this many requests or this time.
const SLOW_ROUND_REQUESTS: u64 = 40;
const LONGEST_SLOW_ROUND_NS: u64 = 1_000_000_000;
/// Stacks are sampled for about this many requests after an eviction, within these times.
const SAMPLED_REQUESTS: u64 = 12;
const SHORTEST_SAMPLING_NS: u64 = 1_500_000;
const LONGEST_SAMPLING_NS: u64 = 20_000_000;

/// Sampling stacks spoils a round's times, so only one round in this many does it.
const ROUNDS_FOR_EACH_SAMPLED: usize = 3;

pub struct Evictions {
    evictor: Evictor,
    /// The CPUs that are evicted together.
    domains: Vec<Vec<u32>>,
    subject: Subject,
    rounds: usize,
    /// The most of the run for which the target may be paused, where only a few evictions are wanted.
    pause_share: Option<f64>,
    paused_ns: u64,
    longest_pause_ns: u64,
}

impl Evictions {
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
    fn cpus_of(&self, place: Place) -> Vec<u32> {
        let allowed = process::status_field(place.tid, "Cpus_allowed_list");
        let mut cpus = allowed.and_then(|list| parse_ranges(&list)).unwrap_or_default();
        let domain = self.domains.iter().find(|domain| domain.contains(&place.cpu));
        cpus.retain(|cpu| *cpu != place.cpu && domain.is_some_and(|domain| domain.contains(cpu)));
        cpus.insert(0, place.cpu);
        cpus
    }

    /// How long to watch the recovery after a pause. The target always keeps at least three quarters of its CPUs' time.
    fn recovery_ns(&self, pause_ns: u64) -> u64 {
        let gap_ns = self.subject.gap_ns;
        let least_ns = (self.subject.gap_ns * SLOW_ROUND_REQUESTS).min(LONGEST_SLOW_ROUND_NS);
        (gap_ns * REQUESTS_PER_ROUND)
            .clamp(SHORTEST_ROUND_NS, LONGEST_ROUND_NS)
            .max(least_ns)
            .max(3 * pause_ns)
    }

    /// Runs one round. With `is_sampled` it samples stacks before and after the eviction, and times no request.
    fn evict(
        &mut self,
        session: &mut Session,
        pid: Pid,
        cpus: &[u32],
        is_sampled: bool,
        found: &mut Batch,
    ) -> Result<()> {
        let spell_ns =
            (self.subject.gap_ns * SAMPLED_REQUESTS).clamp(SHORTEST_SAMPLING_NS, LONGEST_SAMPLING_NS);
        let mut trace = RequestTrace::begin(session, pid);
        let samplers = &session.samplers;
        let evicting = session.programs.evicting();
        let timers: BTreeMap<_, _> =
            cpus.iter().filter_map(|&cpu| Some((cpu, samplers.fast_timer(cpu)?))).collect();
        let sample = |cpu: u32, spell_ns: u64| -> Option<Range<u64>> {
            let timer = timers.get(&cpu).filter(|_| is_sampled)?;
            let start_ns = now_ns();
            timer.set_enabled(true);
            sleep(Duration::from_nanos(spell_ns));
            timer.set_enabled(false);
            Some(start_ns..now_ns())
        };
        let warm = if is_sampled {
            seize::on_cpus(cpus, |cpu| sample(cpu, 3 * spell_ns))?.swap_remove(0)
        } else {
            None
        };
        evicting.store(1, SeqCst);
        let (burst, cold) = self.evictor.burst(cpus, |cpu| {
            evicting.store(0, SeqCst);
            sample(cpu, spell_ns)
        })?;
        let burst_ns = burst.end_ns - burst.start_ns;
        self.paused_ns += burst_ns;
        self.longest_pause_ns = self.longest_pause_ns.max(burst_ns);
        trace.wait(session, self.recovery_ns(burst_ns));
        let mut seen = trace.end(session);
        self.subject.review(&seen, burst_ns);

        let rejected = rejection(&seen, &burst, cpus);
        seen.requests.retain(|request| cpus.contains(&request.cpu));
        let proved = rejected.is_none() && burst.canary.proves_eviction();
        if let Some((warm, cold)) = warm.zip(cold).filter(|_| proved) {
            found
                .observations
                .extend([seen.sampled(session, false, warm), seen.sampled(session, true, cold)]);
        }
        seen.requests.retain(|request| request.end_ns > burst.end_ns);
        let (interrupted, recovery) =
            bins::by_position(if is_sampled { &[] } else { &seen.requests }, burst.end_ns);
        let canary = burst.canary;
        let rung = Some(burst.rung);
        let threads = seen.threads();
        found.rounds.push(Round {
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

/// Why a round proves nothing, if it does not.
fn rejection(seen: &Seen, burst: &Burst, cpus: &[u32]) -> Option<Rejection> {
    let sweep = burst.sweep_start_ns..burst.end_ns;
    let after = || seen.requests.iter().filter(|request| request.start_ns >= burst.end_ns);
    // A thread that went on elsewhere is no longer timed from the eviction, even if it comes back.
    let first_here = after().position(|request| cpus.contains(&request.cpu));
    let came_late = |first: usize| {
        let tid = after().nth(first).map(|request| request.tid);
        after().take(first).any(|request| Some(request.tid) == tid)
    };
    if seen.ran.iter().any(|(cpu, time_ns)| cpus.contains(cpu) && sweep.contains(time_ns)) {
        Some(Rejection::TargetRan)
    } else if first_here.map_or(after().next().is_some(), came_late) {
        Some(Rejection::Moved)
    } else {
        seen.records_lost.then_some(Rejection::RecordsLost)
    }
}

impl Disturbance for Evictions {
    fn round(&mut self, session: &mut Session, found: &mut Batch) -> Result<()> {
        let Some(place) = self.subject.locate(session)? else { return Ok(()) };
        self.rounds += 1;
        let is_sampled = self.pause_share.is_none() && self.rounds.is_multiple_of(ROUNDS_FOR_EACH_SAMPLED);
        self.evict(session, place.pid, &self.cpus_of(place), is_sampled, found)
    }

    /// The test allows for the next pause being twice the longest so far.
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
