//! The one process that an experiment disturbs: which it is, where it runs, and how its requests fare.

use crate::capture::programs::types;
use crate::capture::records::Record;
use crate::capture::session::Session;
use crate::host::clock::{now_ns, process_cpu_ns};
use crate::model::units::nanoseconds;
use crate::model::{Histogram, IDLE_PROXY, Latency, Observation, Pid, RouteId, Tid};
use anyhow::{Result, bail, ensure};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// A target that has finished no request by this time is called idle.
const IDLE_LIMIT_NS: u64 = 3_000_000_000;
/// How long a process is observed to see whether it serves requests.
const LOOK_NS: u64 = 100_000_000;
/// A round stops collecting at this many requests, which bounds its records whatever their rate.
const ENOUGH_REQUESTS: usize = 20_000;

#[derive(Clone, Debug)]
pub struct Request {
    pub route: RouteId,
    pub cpu: u32,
    pub tid: Tid,
    pub start_ns: u64,
    pub end_ns: u64,
    /// The mean time of the request's work. Requests overlap, so neither their starts nor their ends put their work in
    /// order.
    pub centre_ns: u64,
    pub cpu_ns: u64,
    waiting_ns: u64,
    pub probe_ns: u64,
    pub fills: Option<u64>,
}

/// What the disturbed process did while its requests were traced.
#[derive(Default)]
pub struct Seen {
    pid: Pid,
    /// The requests, in the order of `centre_ns`.
    pub requests: Vec<Request>,
    /// Each CPU and time at which the process began to run during an eviction.
    pub ran: Vec<(u32, u64)>,
    pub records_lost: bool,
}

impl Seen {
    /// The number of threads that served at least a quarter as many requests as the busiest.
    pub fn threads(&self) -> u32 {
        let mut counts = BTreeMap::<Tid, usize>::new();
        self.requests.iter().for_each(|request| *counts.entry(request.tid).or_default() += 1);
        let most = counts.values().copied().max().unwrap_or(0);
        counts.values().filter(|&&count| 4 * count >= most).count() as u32
    }

    pub fn sampled(&self, session: &Session, starved: bool, time_ns: Range<u64>) -> Observation {
        let mut requests = BTreeMap::new();
        for request in self.requests.iter().filter(|request| time_ns.contains(&request.centre_ns)) {
            *requests.entry(request.route).or_default() += 1;
        }
        Observation::Sampled {
            pid: self.pid,
            starved,
            start_ns: time_ns.start - session.started_ns,
            end_ns: time_ns.end - session.started_ns,
            requests,
        }
    }

    /// The p99 of running and waiting time. Time blocked is left out: an experiment adds none, and a long poll is no
    /// reason to stop.
    fn p99_ns(&self) -> Option<u64> {
        let times: Histogram =
            self.requests.iter().map(|request| request.cpu_ns + request.waiting_ns).collect();
        times.quantile(0.99).map(|ns| ns as u64)
    }
}

/// Makes the kernel send a record for each of one process's requests, and collects those.
pub struct RequestTrace {
    seen: Seen,
    lost_before: u64,
}

impl RequestTrace {
    pub fn begin(session: &Session, pid: Pid) -> RequestTrace {
        session.programs.watched_pid().store(pid.0, SeqCst);
        RequestTrace { seen: Seen { pid, ..Seen::default() }, lost_before: lost(session) }
    }

    /// Collects for this long. It mostly sleeps, because our own work would disturb the cache.
    pub fn wait(&mut self, session: &mut Session, duration_ns: u64) {
        let deadline = now_ns() + duration_ns;
        while let Some(left) = deadline.checked_sub(now_ns()) {
            std::thread::sleep(Duration::from_nanos(left).min(Duration::from_millis(40)));
            self.collect(session);
            if self.seen.requests.len() > ENOUGH_REQUESTS {
                session.programs.watched_pid().store(0, SeqCst);
            }
        }
    }

    pub fn end(mut self, session: &mut Session) -> Seen {
        session.programs.watched_pid().store(0, SeqCst);
        self.collect(session);
        self.seen.requests.sort_by_key(|request| request.centre_ns);
        Seen { records_lost: lost(session) > self.lost_before, ..self.seen }
    }

    fn collect(&mut self, session: &mut Session) {
        for record in session.receive(Duration::ZERO) {
            match record {
                Record::Ran { cpu, time_ns } => self.seen.ran.push((cpu, time_ns)),
                Record::Request(raw) => self.seen.requests.push(Request {
                    route: session.routes.index(&session.programs, raw.route),
                    cpu: raw.cpu,
                    tid: Tid(raw.tid),
                    start_ns: raw.start_ns,
                    end_ns: raw.end_ns,
                    // `moment` is the sum of each span's CPU time times its offset, in units of 1,024 ns.
                    centre_ns: raw.start_ns + ((raw.moment / raw.cpu_ns.max(1)) << 10),
                    cpu_ns: raw.cpu_ns,
                    waiting_ns: raw.waiting_ns,
                    probe_ns: raw.probe_ns.into(),
                    fills: raw.fills.try_into().ok(),
                }),
                _ => {}
            }
        }
    }
}

fn lost(session: &Session) -> u64 {
    session.programs.tally(types::tally::TALLY_RING_FULL.0)
}

/// Where the subject last served most of its requests.
#[derive(Clone, Copy)]
pub struct Place {
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: u32,
}

pub struct Subject {
    place: Option<Place>,
    /// The mean time from one of its requests to the next.
    pub gap_ns: u64,
    pub latency: Latency,
}

impl Subject {
    pub fn new(latency_limit: Duration) -> Subject {
        let limit_ns = Some(latency_limit.as_nanos().try_into().unwrap_or(u64::MAX));
        Subject { place: None, gap_ns: 0, latency: Latency { limit_ns, ..Latency::default() } }
    }

    /// Where the process runs. If none has been chosen, or it has gone, this searches for a moment and returns `None`.
    pub fn locate(&mut self, session: &mut Session) -> Result<Option<Place>> {
        self.place = self.place.filter(|place| session.probes.processes().any(|pid| pid == place.pid));
        if self.place.is_none() {
            return self.choose(session).map(|()| None);
        }
        Ok(self.place)
    }

    /// Follows the process to where it now runs, and notes what the round did to its latency.
    pub fn review(&mut self, seen: &Seen, pause_ns: u64) {
        self.follow(seen);
        self.latency.worst_ns = self.latency.worst_ns.max(seen.p99_ns()).max(Some(pause_ns));
    }

    fn follow(&mut self, seen: &Seen) {
        let mut counts = BTreeMap::<_, usize>::new();
        let recent = &seen.requests[seen.requests.len() / 2..];
        recent.iter().for_each(|request| *counts.entry((request.tid, request.cpu)).or_default() += 1);
        let busiest = counts.into_iter().max_by_key(|&(_, count)| count);
        self.place = busiest.map(|((tid, cpu), _)| Place { pid: seen.pid, tid, cpu });
        self.gap_ns = match recent {
            [first, .., last] => (last.centre_ns - first.centre_ns) / (recent.len() as u64 - 1),
            _ => LOOK_NS,
        };
    }

    /// Picks the probed process that uses the most CPU, once that is seen to finish a request.
    fn choose(&mut self, session: &mut Session) -> Result<()> {
        let cpu_ns = |pid| process_cpu_ns(pid).unwrap_or(0);
        let before: Vec<_> = session.probes.processes().map(|pid| (pid, cpu_ns(pid))).collect();
        session.wait(Duration::from_nanos(LOOK_NS / 2));
        let busiest = before.into_iter().max_by_key(|&(pid, then)| cpu_ns(pid).saturating_sub(then));
        let pid = busiest.map(|(pid, _)| pid).unwrap_or_default();
        let mut trace = RequestTrace::begin(session, pid);
        trace.wait(session, LOOK_NS);
        let seen = trace.end(session);
        self.follow(&seen);
        let waited = session.elapsed_ns() > IDLE_LIMIT_NS;
        if let Some(calm_ns) = seen.p99_ns().filter(|_| self.latency.before_ns.is_none()) {
            self.latency.before_ns = Some(calm_ns);
            ensure!(
                Some(calm_ns) <= self.latency.limit_ns,
                "requests already take {} at p99, which is over the limit; nothing was disturbed, so raise --max-latency",
                nanoseconds(calm_ns as f64)
            );
        } else if session.probes.proxy.is_none() && (session.command.is_none() || waited) {
            bail!(
                "the target is no known proxy, so it has no requests to time; name them with --request-start and --request-end"
            );
        } else if waited && self.place.is_none() && !session.has_served() {
            bail!(IDLE_PROXY);
        }
        Ok(())
    }
}
