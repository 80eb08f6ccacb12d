//! Chooses the subject, which is the one process that an experiment disturbs, and traces its requests.
//!
//! Each round (one eviction of its data from cache, or one allocation of L3) needs to know where the subject
//! runs and how often it serves a request. Both come from the trace of the round before.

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

/// A target that has finished no request this long into the recording is reported as idle. A longer wait
/// would suit slower traffic, and delay the error.
const IDLE_LIMIT_NS: u64 = 3_000_000_000;
/// How long a process is traced to see whether it serves requests. One try is enough from about ten requests
/// a second, and a slower process is tried again.
const TRIAL_TRACE_NS: u64 = 100_000_000;
/// A trace stops collecting at about this many requests, which bounds its memory whatever their rate.
const MAX_TRACED_REQUESTS: usize = 20_000;
/// The longest sleep between two collections of a trace's records, chosen by judgement. Waking more often
/// would disturb the cache, and much less often would let a busy target fill the ring buffer.
const COLLECTION_INTERVAL: Duration = Duration::from_millis(40);

/// One traced request of the subject.
#[derive(Clone, Debug)]
pub struct Request {
    pub route: RouteId,
    pub cpu: u32,
    pub tid: Tid,
    pub start_ns: u64,
    pub end_ns: u64,
    /// The mean of the times at which the request ran, weighted by CPU time. Requests overlap, so neither
    /// their starts nor their ends put their work in order.
    pub centre_ns: u64,
    pub cpu_ns: u64,
    /// The time that the request spent waiting to run.
    waiting_ns: u64,
    /// The part of `cpu_ns` that our own probes took.
    pub probe_ns: u64,
    /// The cache lines fetched from beyond L3, if a counter measured them.
    pub fills: Option<u64>,
}

/// What the subject did while its requests were traced.
#[derive(Default)]
pub struct Traced {
    pid: Pid,
    /// The requests, in the order of `centre_ns`.
    pub requests: Vec<Request>,
    /// Each CPU and time at which the process began to run during an eviction.
    pub ran_during_eviction: Vec<(u32, u64)>,
    /// Whether the ring buffer overflowed during the trace.
    pub records_lost: bool,
}

impl Traced {
    /// The number of threads that served at least a quarter as many requests as the busiest.
    pub fn serving_threads(&self) -> u32 {
        let mut counts = BTreeMap::<Tid, usize>::new();
        self.requests.iter().for_each(|request| *counts.entry(request.tid).or_default() += 1);
        let most = counts.values().copied().max().unwrap_or(0);
        counts.values().filter(|&&count| 4 * count >= most).count() as u32
    }

    /// Describes a period in which stacks were sampled, with the requests that it covered. `starved` says
    /// whether the subject had been deprived of cache.
    pub fn sampled_period(&self, session: &Session, starved: bool, time_ns: Range<u64>) -> Observation {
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

    /// The p99 of the time that requests spent running or waiting to run. Time blocked is left out: an
    /// experiment adds none, and a long poll is no reason to stop.
    fn p99_ns(&self) -> Option<u64> {
        let times: Histogram =
            self.requests.iter().map(|request| request.cpu_ns + request.waiting_ns).collect();
        times.quantile(0.99).map(|ns| ns as u64)
    }
}

/// A trace in progress, for which BPF sends a record of each of one process's requests.
pub struct RequestTrace {
    traced: Traced,
    lost_before: u64,
}

impl RequestTrace {
    pub fn begin(session: &Session, pid: Pid) -> RequestTrace {
        session.programs.experiment_pid().store(pid.0, SeqCst);
        RequestTrace { traced: Traced { pid, ..Traced::default() }, lost_before: lost_records(session) }
    }

    /// Collects records for `duration_ns`. It mostly sleeps, because our own work would disturb the cache.
    pub fn wait(&mut self, session: &mut Session, duration_ns: u64) {
        let deadline = now_ns() + duration_ns;
        while let Some(left) = deadline.checked_sub(now_ns()) {
            std::thread::sleep(Duration::from_nanos(left).min(COLLECTION_INTERVAL));
            self.collect(session);
            if self.traced.requests.len() > MAX_TRACED_REQUESTS {
                session.programs.experiment_pid().store(0, SeqCst);
            }
        }
    }

    /// Hands over the requests that have ended so far, and goes on tracing.
    pub fn take_so_far(&mut self, session: &Session) -> Traced {
        session.programs.experiment_pid().store(self.traced.pid.0, SeqCst);
        Traced { requests: std::mem::take(&mut self.traced.requests), ..Traced::default() }
    }

    pub fn end(mut self, session: &mut Session) -> Traced {
        session.programs.experiment_pid().store(0, SeqCst);
        self.collect(session);
        self.traced.requests.sort_by_key(|request| request.centre_ns);
        Traced { records_lost: lost_records(session) > self.lost_before, ..self.traced }
    }

    fn collect(&mut self, session: &mut Session) {
        for record in session.receive(Duration::ZERO) {
            match record {
                Record::Ran { cpu, time_ns } => self.traced.ran_during_eviction.push((cpu, time_ns)),
                Record::Request(raw) => self.traced.requests.push(Request {
                    route: session.routes.index(&session.programs, raw.route),
                    cpu: raw.cpu,
                    tid: Tid(raw.tid),
                    start_ns: raw.start_ns,
                    end_ns: raw.end_ns,
                    // `age_weighted_cpu` sums, over each stretch that the request ran, its CPU time
                    // multiplied by the request's age in units of 1,024 ns.
                    centre_ns: raw.start_ns + ((raw.age_weighted_cpu / raw.cpu_ns.max(1)) << 10),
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

/// The number of records dropped so far because the ring buffer was full.
fn lost_records(session: &Session) -> u64 {
    session.programs.tally(types::tally::TALLY_RING_FULL.0)
}

/// The thread and CPU on which the subject lately served most of its requests.
#[derive(Clone, Copy)]
pub struct Placement {
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: u32,
}

/// The process that is being disturbed, and the effect on its latency so far.
pub struct Subject {
    placement: Option<Placement>,
    /// The mean time from one of the subject's requests to the next.
    pub request_gap_ns: u64,
    pub latency: Latency,
}

impl Subject {
    pub fn new(latency_limit: Duration) -> Subject {
        let limit_ns = Some(latency_limit.as_nanos().try_into().unwrap_or(u64::MAX));
        Subject { placement: None, request_gap_ns: 0, latency: Latency { limit_ns, ..Latency::default() } }
    }

    /// Returns where the subject runs. If there is no subject yet, or it has gone, this tries to choose one
    /// and returns `None`.
    pub fn locate(&mut self, session: &mut Session) -> Result<Option<Placement>> {
        self.placement =
            self.placement.filter(|placement| session.probes.processes().any(|pid| pid == placement.pid));
        if self.placement.is_none() {
            return self.choose(session).map(|()| None);
        }
        Ok(self.placement)
    }

    /// Updates the subject's placement and its worst latency after a round, which paused it for `pause_ns`.
    pub fn note_round(&mut self, traced: &Traced, pause_ns: u64) {
        self.update_placement(traced);
        self.note_latency(traced, pause_ns);
    }

    pub fn note_latency(&mut self, traced: &Traced, pause_ns: u64) {
        self.latency.worst_ns = self.latency.worst_ns.max(traced.p99_ns()).max(Some(pause_ns));
    }

    /// Updates the placement and the rate of requests from the second half of a trace.
    fn update_placement(&mut self, traced: &Traced) {
        let mut counts = BTreeMap::<_, usize>::new();
        let recent = &traced.requests[traced.requests.len() / 2..];
        recent.iter().for_each(|request| *counts.entry((request.tid, request.cpu)).or_default() += 1);
        let busiest = counts.into_iter().max_by_key(|&(_, count)| count);
        self.placement = busiest.map(|((tid, cpu), _)| Placement { pid: traced.pid, tid, cpu });
        self.request_gap_ns = match recent {
            [first, .., last] => (last.centre_ns - first.centre_ns) / (recent.len() as u64 - 1),
            _ => TRIAL_TRACE_NS,
        };
    }

    /// Picks the probed process that uses the most CPU, if it is seen to finish a request. Fails if the
    /// target is idle, has no requests to time, or is already over the latency limit.
    fn choose(&mut self, session: &mut Session) -> Result<()> {
        let cpu_ns = |pid| process_cpu_ns(pid).unwrap_or(0);
        let before: Vec<_> = session.probes.processes().map(|pid| (pid, cpu_ns(pid))).collect();
        session.wait(Duration::from_nanos(TRIAL_TRACE_NS / 2));
        let busiest =
            before.into_iter().max_by_key(|&(pid, before_ns)| cpu_ns(pid).saturating_sub(before_ns));
        let pid = busiest.map(|(pid, _)| pid).unwrap_or_default();
        let mut trace = RequestTrace::begin(session, pid);
        trace.wait(session, TRIAL_TRACE_NS);
        let traced = trace.end(session);
        self.update_placement(&traced);
        let is_past_idle_limit = session.elapsed_ns() > IDLE_LIMIT_NS;
        if let Some(undisturbed_p99_ns) = traced.p99_ns().filter(|_| self.latency.before_ns.is_none()) {
            self.latency.before_ns = Some(undisturbed_p99_ns);
            ensure!(
                Some(undisturbed_p99_ns) <= self.latency.limit_ns,
                "requests already take {} at p99, which is over the limit; nothing was disturbed, so raise --max-latency",
                nanoseconds(undisturbed_p99_ns as f64)
            );
        } else if session.probes.proxy.is_none() && (session.command.is_none() || is_past_idle_limit) {
            bail!(
                "the target is no known proxy, so it has no requests to time; name them with --request-start and --request-end"
            );
        } else if is_past_idle_limit && self.placement.is_none() && !session.has_served() {
            bail!(IDLE_PROXY);
        }
        Ok(())
    }
}
