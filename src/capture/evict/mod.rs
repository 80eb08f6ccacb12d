//! The recovery-curve experiment: empty the target's caches, and watch its requests get cheap again.
//! `docs/sensitivity.md` explains the method.

mod bins;
mod burst;

use super::programs::types;
use super::records::Record;
use super::session::Session;
use crate::host::clock::now_ns;
use crate::model::units::parse_ranges;
use crate::model::{Experiment, Host, Method, Rejection, Round};
use crate::target::process;
use anyhow::{Result, bail};
use burst::Evictor;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const MIN_SWEEP_BYTES: u64 = 64 << 20;
/// A round lasts for about this many requests, within these times.
const REQUESTS_PER_ROUND: f64 = 400.0;
const ROUND_NS: (f64, f64) = (50e6, 1e9);
const IDLE_LIMIT_NS: u64 = 3_000_000_000;

pub struct Evictions {
    evictor: Evictor,
    /// The CPUs of each L3 domain.
    domains: Vec<Vec<u32>>,
    /// The one process that is disturbed.
    subject: Option<u32>,
    recovery_ns: f64,
}

impl Evictions {
    pub fn sweep_bytes(host: &Host) -> u64 {
        host.l3_domains.iter().map(|domain| 2 * domain.bytes).fold(MIN_SWEEP_BYTES, u64::max)
    }

    pub fn new(host: &Host) -> Result<Evictions> {
        let evictor = Evictor::new(Evictions::sweep_bytes(host) as usize)?;
        let domains = host.l3_domains.iter().map(|domain| domain.cpus.clone()).collect();
        Ok(Evictions { evictor, domains, subject: None, recovery_ns: ROUND_NS.0 })
    }

    pub fn describe(&self) -> Experiment {
        Experiment { method: Method::Evict, sweep_bytes: self.evictor.sweep_bytes() }
    }

    /// Runs one round, or spends a moment looking for a process that serves requests.
    pub fn step(&mut self, session: &mut Session) -> Result<Option<Round>> {
        let known = self.subject.filter(|&pid| session.probes.processes().any(|probed| probed == pid));
        let Some((pid, cpus)) = known.and_then(|pid| Some((pid, self.cpus_of(pid)?))) else {
            self.choose_subject(session)?;
            return Ok(None);
        };
        let lost = |session: &Session| session.programs.tally(types::tally::TALLY_RING_FULL.0);
        let lost_before = lost(session);
        session.programs.watched_pid().store(pid, SeqCst);
        session.programs.evicting().store(1, SeqCst);
        let burst = self.evictor.burst(&cpus, session.programs.evicting());
        let records = watch(session, self.recovery_ns);
        let burst = burst?;

        let (mut requests, mut rejected) =
            (Vec::new(), (lost(session) > lost_before).then_some(Rejection::RecordsLost));
        for record in records {
            match record {
                Record::Ran { cpu, time_ns }
                    if cpus.contains(&cpu) && (burst.sweep_start_ns..burst.end_ns).contains(&time_ns) =>
                {
                    rejected = Some(Rejection::TargetRan);
                }
                Record::Request(mut request)
                    if cpus.contains(&request.cpu) && request.end_ns > burst.end_ns =>
                {
                    request.route = session.routes.index(&session.programs, request.route);
                    requests.push(request);
                }
                _ => {}
            }
        }
        self.pace(requests.len(), self.recovery_ns, burst.end_ns - burst.start_ns);
        if requests.is_empty() {
            self.subject = None;
        }
        let (interrupted, recovery) = bins::fill(requests, burst.end_ns);
        Ok(Some(Round {
            burst_ns: burst.end_ns - burst.start_ns,
            rejected,
            canary: burst.canary,
            interrupted,
            recovery,
        }))
    }

    /// The target always keeps at least three quarters of its CPUs' time.
    fn pace(&mut self, requests: usize, watched_ns: f64, burst_ns: u64) {
        let wanted = watched_ns * REQUESTS_PER_ROUND / requests.max(1) as f64;
        self.recovery_ns = wanted.clamp(ROUND_NS.0, ROUND_NS.1).max(3.0 * burst_ns as f64);
    }

    /// The probed process that uses the most CPU, once it is seen to finish a request.
    fn choose_subject(&mut self, session: &mut Session) -> Result<()> {
        const LOOK_NS: f64 = 100e6;
        let cpu_ns = |pid| crate::host::clock::process_cpu_ns(pid).unwrap_or(0);
        let before: Vec<_> = session.probes.processes().map(|pid| (pid, cpu_ns(pid))).collect();
        watch(session, LOOK_NS / 2.0);
        let busiest = before
            .into_iter()
            .max_by_key(|&(pid, then)| cpu_ns(pid).saturating_sub(then))
            .map(|found| found.0);
        session.programs.watched_pid().store(busiest.unwrap_or(0), SeqCst);
        let requests = watch(session, LOOK_NS).len();
        if requests > 0 {
            self.subject = busiest;
            self.pace(requests, LOOK_NS, 0);
        } else if session.probes.proxy.is_none()
            && (session.command.is_none() || session.elapsed_ns() > IDLE_LIMIT_NS)
        {
            bail!(
                "the target is no known proxy, so it has no requests to time; name them with --request-start and --request-end"
            );
        } else if session.elapsed_ns() > IDLE_LIMIT_NS && !session.has_served() {
            bail!(crate::model::IDLE_PROXY);
        }
        Ok(())
    }

    /// Where the process may run within the L3 domain of its busiest thread, that thread's CPU first.
    fn cpus_of(&self, pid: u32) -> Option<Vec<u32>> {
        let threads =
            process::threads(pid).into_iter().filter_map(|tid| Some((tid, process::thread_stat(pid, tid)?)));
        let (tid, busiest) = threads.max_by_key(|(_, stat)| stat.cpu_ticks)?;
        let mut cpus = parse_ranges(&process::status_field(tid, "Cpus_allowed_list")?)?;
        let domain = self.domains.iter().find(|domain| domain.contains(&busiest.last_cpu));
        cpus.retain(|cpu| *cpu != busiest.last_cpu && domain.is_some_and(|domain| domain.contains(cpu)));
        cpus.insert(0, busiest.last_cpu);
        Some(cpus)
    }
}

/// Sleeps, since our own work would disturb the cache, and then collects the watched process's records.
fn watch(session: &mut Session, duration_ns: f64) -> Vec<Record> {
    /// Bounds the records of a round, whatever the rate of requests.
    const ENOUGH: usize = 20_000;
    let (deadline, mut records) = (now_ns() + duration_ns as u64, Vec::new());
    while let Some(left) = deadline.checked_sub(now_ns()) {
        std::thread::sleep(Duration::from_nanos(left).min(Duration::from_millis(50)));
        records.extend(session.receive(Duration::ZERO));
        if records.len() > ENOUGH {
            session.programs.watched_pid().store(0, SeqCst);
        }
    }
    session.programs.watched_pid().store(0, SeqCst);
    records.extend(session.receive(Duration::ZERO));
    records
}
