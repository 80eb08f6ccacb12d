//! Empties the target's caches, and watches its requests get cheap again.

mod burst;
mod seize;
mod survey;

use super::subject::{Place, Seen, Subject, Watch};
use super::{Experimenter, bins};
use crate::capture::session::Session;
use crate::host::clock::now_ns;
use crate::model::units::parse_ranges;
use crate::model::{Batch, Experiment, Footprint, Host, Method, Observation, Rejection, Round};
use crate::target::{process, referenced};
use anyhow::Result;
use burst::{Burst, Evictor};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;
use survey::Survey;

const MIN_SWEEP_BYTES: u64 = 64 << 20;
/// A round lasts for about this many requests, within these times.
const REQUESTS_PER_ROUND: u64 = 400;
const ROUND_NS: (u64, u64) = (50_000_000, 200_000_000);
/// A slow target gets longer, for up to this many requests or this time.
const SLOW_ROUND: (u64, u64) = (40, 1_000_000_000);
const SAMPLED_REQUESTS: u64 = 12;
const SAMPLED_NS: (u64, u64) = (1_500_000, 20_000_000);

/// Each way of looking would spoil the others, so they take turns.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    Pages,
    Survey,
    Samples,
    Times,
}

const TURNS: [Look; 9] = {
    use Look::*;
    [Pages, Survey, Times, Samples, Times, Survey, Times, Samples, Times]
};

pub struct Evictions {
    evictor: Evictor,
    /// The CPUs that are evicted together.
    domains: Vec<Vec<u32>>,
    subject: Subject,
    turn: usize,
    /// The subject's, as of the last count of its pages.
    regions: (u32, Vec<referenced::Region>),
}

impl Evictions {
    pub fn sweep_bytes(host: &Host) -> u64 {
        host.l3_domains.iter().map(|domain| 2 * domain.bytes).fold(MIN_SWEEP_BYTES, u64::max)
    }

    pub fn new(domains: Vec<Vec<u32>>, sweep_bytes: u64, latency_limit: Duration) -> Result<Evictions> {
        let (evictor, subject) = (Evictor::new(sweep_bytes as usize)?, Subject::new(latency_limit));
        Ok(Evictions { evictor, domains, subject, turn: 0, regions: (0, Vec::new()) })
    }

    /// Where the thread may run within its present domain, its own CPU first.
    fn cpus_of(&self, place: Place) -> Vec<u32> {
        let allowed = process::status_field(place.tid, "Cpus_allowed_list");
        let mut cpus = allowed.and_then(|list| parse_ranges(&list)).unwrap_or_default();
        let domain = self.domains.iter().find(|domain| domain.contains(&place.cpu));
        cpus.retain(|cpu| *cpu != place.cpu && domain.is_some_and(|domain| domain.contains(cpu)));
        cpus.insert(0, place.cpu);
        cpus
    }

    /// The target always keeps at least three quarters of its CPUs' time.
    fn recovery_ns(&self, pause_ns: u64) -> u64 {
        let (gap_ns, least_ns) =
            (self.subject.gap_ns, (self.subject.gap_ns * SLOW_ROUND.0).min(SLOW_ROUND.1));
        (gap_ns * REQUESTS_PER_ROUND).clamp(ROUND_NS.0, ROUND_NS.1).max(least_ns).max(3 * pause_ns)
    }

    fn count_pages(&mut self, session: &mut Session, pid: u32, cpus: &[u32]) -> Result<Option<Observation>> {
        if referenced::clear(pid).is_none() {
            return Ok(None);
        }
        let mut watch = Watch::begin(session, pid);
        let pause = self.evictor.empty_tlbs(cpus)?;
        let (length_ns, mut readings) = (self.recovery_ns(0), Vec::new());
        for part in [256, 64, 16, 4, 1] {
            watch.wait(session, (pause.end + length_ns / part).saturating_sub(now_ns()));
            // Pages that are marked during the reading only add to an upper bound.
            readings.extend(Some(now_ns()).zip(referenced::bytes(pid)));
        }
        self.regions = (pid, referenced::regions(pid));
        let (seen, pause_ns) = (watch.end(session), pause.end - pause.start);
        self.subject.review(&seen, pause_ns);
        let count = |(time_ns, bytes)| Footprint { requests: seen.requests_in(pause.end..time_ns), bytes };
        Ok(Some(Observation::Pages { pause_ns, counts: readings.into_iter().map(count).collect() }))
    }

    fn evict(
        &mut self,
        session: &mut Session,
        pid: u32,
        cpus: &[u32],
        look: Look,
        found: &mut Batch,
    ) -> Result<()> {
        let can_survey = look == Look::Survey && self.regions.0 == pid && !self.regions.1.is_empty();
        let survey =
            can_survey.then(|| Survey::prepare(&session.programs, &self.regions.1, cpus)).transpose()?;
        let spell_ns = (self.subject.gap_ns * SAMPLED_REQUESTS).clamp(SAMPLED_NS.0, SAMPLED_NS.1);
        let mut watch = Watch::begin(session, pid);
        let (samplers, evicting) = (&session.samplers, session.programs.evicting());
        let timers: Vec<_> = cpus.iter().map(|&cpu| (cpu, samplers.fast_timer(cpu))).collect();
        let sample = |cpu: u32, spell_ns: u64| -> Option<Range<u64>> {
            let timer = timers.iter().find(|timer| timer.0 == cpu && look == Look::Samples)?.1?;
            let start_ns = now_ns();
            timer.set_enabled(true);
            sleep(Duration::from_nanos(spell_ns));
            timer.set_enabled(false);
            Some(start_ns..now_ns())
        };
        let warm = if look == Look::Samples {
            seize::on_cpus(cpus, |cpu| sample(cpu, 3 * spell_ns))?.swap_remove(0)
        } else {
            None
        };
        evicting.store(1, SeqCst);
        session.programs.surveying().store(can_survey.into(), SeqCst);
        let (burst, cold) = self.evictor.burst(cpus, |cpu| {
            evicting.store(0, SeqCst);
            sample(cpu, spell_ns)
        })?;
        let burst_ns = burst.end_ns - burst.start_ns;
        watch.wait(session, self.recovery_ns(burst_ns));
        session.programs.surveying().store(0, SeqCst);
        let mut seen = watch.end(session);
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
        if let Some(survey) = survey.filter(|_| proved) {
            let whole = || seen.requests.iter().filter(|request| request.start_ns >= burst.end_ns);
            let footprint = |(time_ns, bytes)| Footprint {
                requests: whole().filter(|request| request.centre_ns < time_ns).count() as u32,
                bytes,
            };
            let batches = survey.read(&session.programs, burst.canary.flushed)?;
            found.observations.push(Observation::Survey(batches.into_iter().map(footprint).collect()));
        }
        let untimed = can_survey || look == Look::Samples;
        let (interrupted, recovery) =
            bins::by_position(if untimed { &[] } else { &seen.requests }, burst.end_ns);
        let (canary, rung, threads) = (burst.canary, Some(burst.rung), seen.threads());
        found.rounds.push(Round {
            burst_ns,
            rejected,
            canary,
            interrupted,
            recovery,
            untimed,
            threads,
            rung,
        });
        Ok(())
    }
}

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

impl Experimenter for Evictions {
    fn step(&mut self, session: &mut Session, found: &mut Batch) -> Result<()> {
        let Some(place) = self.subject.locate(session)? else { return Ok(()) };
        let (cpus, look) = (self.cpus_of(place), TURNS[self.turn % TURNS.len()]);
        self.turn += 1;
        if look == Look::Pages {
            found.observations.extend(self.count_pages(session, place.pid, &cpus)?);
            return Ok(());
        }
        self.evict(session, place.pid, &cpus, look, found)
    }

    fn describe(&self) -> Experiment {
        let latency = self.subject.latency.clone();
        Experiment { method: Method::Evict, sweep_bytes: self.evictor.sweep_bytes(), latency }
    }
}
