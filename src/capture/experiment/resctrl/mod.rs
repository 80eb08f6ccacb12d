//! Times one process's requests under several allocations of L3, in a resctrl group of our own.
//!
//! Each round is one step, which tries one number of ways. A cycle tries every number once, in random order.

pub mod journal;
mod schemata;
mod tree;

pub use tree::Resctrl;

use super::subject::{Placement, RequestTrace, Subject};
use super::{Disturbance, bins};
use crate::capture::session::Session;
use crate::host::clock::now_ns;
use crate::model::{Batch, Experiment, Host, L3Domain, Method, Observation, Pid, Step, Unsupported};
use crate::target::process;
use anyhow::{Context, Result, ensure};
use journal::{Guard, Journal};
use schemata::{Schemata, WayLimit};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

/// The numbers of L3 ways to try. They are closest at the small end, where host generations differ. The
/// process's full allocation is tried as well.
const WAYS: [u32; 6] = [0, 1, 2, 4, 8, 12];
/// How often L3 occupancy is read after a change of allocation. Two readings that agree count as settled, so
/// they must be far enough apart for occupancy to move.
const SETTLE_POLL_NS: u64 = 20_000_000;
/// Two readings agree if they differ by at most 2% of the occupancy, or by a quarter of the slack if that is
/// more. Both are judgements: a tighter test may never pass, and a looser one times a cache in mid-change.
const OCCUPANCY_TOLERANCE_DIVISOR: u64 = 50;
const SLACK_TOLERANCE_DIVISOR: u64 = 4;
/// The slack, by which a settled occupancy may exceed the allocation, is a quarter of a way. That is a
/// judgement, and keeps it well below the one way that separates the closest allocations.
const WAY_SLACK_DIVISOR: u64 = 4;
/// The longest wait for occupancy to settle. It keeps a step well within the watchdog's timeout of 10 s.
const SETTLE_LIMIT_NS: u64 = 1_500_000_000;
/// The fixed wait after a change of allocation, where occupancy can't be read. A longer wait would be surer
/// to let the cache adjust, and leave time for fewer steps.
const UNMONITORED_SETTLE_NS: u64 = 300_000_000;
/// Each allocation is timed for about this many requests, within the two times below. Longer steps are each
/// more precise, but let the host's speed drift further within a cycle.
const REQUESTS_PER_STEP: u64 = 1000;
const SHORTEST_STEP_NS: u64 = 100_000_000;
const LONGEST_STEP_NS: u64 = 400_000_000;
/// How long stacks are sampled under the smallest and the full allocation: 200 samples on a busy CPU, at 10
/// kHz.
const STACK_SAMPLING_NS: u64 = 20_000_000;
/// The tries for resctrl's lock, 100 ms apart. Two seconds is a round figure, meant to outlast another
/// program's brief change without hanging on one that keeps the lock.
const LOCK_TRIES: u32 = 20;

/// The target process, while its threads are in our resctrl group.
struct ConfinedProcess {
    pid: Pid,
    guard: Guard,
    /// The process's allocation before the experiment, as masks of ways.
    original: Schemata,
    /// The same allocation in bytes.
    original_bytes: Schemata,
}

/// The disturbance that takes cache from the target through resctrl.
pub struct Allocations {
    tree: Resctrl,
    domains: Vec<L3Domain>,
    subject: Subject,
    confined: Option<ConfinedProcess>,
    cycle: u32,
    /// The numbers of ways that this cycle has yet to try. `u32::MAX` stands for the full allocation.
    untried_ways: Vec<u32>,
}

impl ConfinedProcess {
    /// Moves the process's threads into a new group, which starts with the allocation that they had.
    fn confine(tree: &Resctrl, placement: Placement) -> Result<ConfinedProcess> {
        // By convention, programs that change resctrl first lock its root folder.
        let root = File::open(&tree.root)?;
        ensure!(
            (0..LOCK_TRIES).any(|_| journal::try_lock(&root) || {
                std::thread::sleep(Duration::from_millis(100));
                false
            }),
            Unsupported::new("another program holds resctrl's lock", "wait for it, or use --method evict")
        );
        let home = tree
            .control_groups()
            .into_iter()
            .find(|group| tree.tasks(group).contains(&placement.tid))
            .unwrap_or_default();
        // A thread in the default group gets the allocation of the group that owns its CPU.
        let source_group =
            if home.as_os_str().is_empty() { tree.owner_of_cpu(placement.cpu) } else { home.clone() };
        let name = source_group.to_string_lossy();
        let mode = tree.read(&source_group, "mode").unwrap_or_default();
        ensure!(!name.starts_with("cachelens-"), "another experiment has this process; wait for it to end");
        ensure!(
            mode != "exclusive",
            Unsupported::new(
                format!("the target's resctrl group /{name} is exclusive, so no other may use its ways"),
                "use --method evict"
            )
        );
        let original = tree.schemata(&source_group, "schemata")?;
        let original_bytes = tree.schemata(&source_group, "size")?;
        // Threads that are in other control groups keep their allocations.
        let mut threads = process::threads(placement.pid);
        let home_threads = tree.tasks(&home);
        threads.retain(|tid| home_threads.contains(tid));
        let mut monitor_groups = BTreeMap::new();
        for group in tree.monitor_groups(&home) {
            let members = tree.tasks(&group).into_iter().filter(|tid| threads.contains(tid));
            monitor_groups.extend(members.map(|tid| (tid, group.clone())));
        }

        let group = PathBuf::from(format!("cachelens-{}", std::process::id()));
        let guard = Guard::new(Journal { tree: tree.clone(), group: group.clone(), home, monitor_groups })?;
        fs::create_dir(tree.root.join(&group)).map_err(|error| tree.refused("make a group", &error))?;
        let confined = ConfinedProcess { pid: placement.pid, guard, original, original_bytes };
        confined.limit_ways(None)?;
        for tid in threads {
            match tree.write(&group, "tasks", &format!("{tid}\n")) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                    Err(tree.refused("move a thread", &error))?
                }
                _ => {}
            }
        }
        Ok(confined)
    }

    /// Narrows the original allocation, or with `None` restores it.
    fn limit_ways(&self, limit: Option<WayLimit>) -> Result<()> {
        let Journal { tree, group, .. } = &self.guard.journal;
        let written = tree.write(group, "schemata", &self.original.limited(limit));
        Ok(written.map_err(|error| tree.refused("set the allocation", &error))?)
    }

    /// Waits until occupancy is steady within the allocation, because a mask limits only new lines. Returns
    /// the last occupancy, and whether it settled. Where occupancy can't be read, a fixed wait counts as
    /// settled. `wait` returns whether to go on.
    fn settle(
        &self,
        domain: u32,
        allowed_bytes: u64,
        slack_bytes: u64,
        mut wait: impl FnMut(u64) -> bool,
    ) -> (Option<u64>, bool) {
        let Journal { tree, group, .. } = &self.guard.journal;
        let (start_ns, mut previous) = (now_ns(), None);
        loop {
            if !wait(SETTLE_POLL_NS) {
                return (previous, false);
            }
            let occupancy = tree.occupancy(group, domain);
            let waited_ns = now_ns() - start_ns;
            let steady = occupancy.zip(previous).is_some_and(|(occupancy, previous): (u64, u64)| {
                occupancy <= allowed_bytes + slack_bytes
                    && occupancy.abs_diff(previous)
                        <= (occupancy / OCCUPANCY_TOLERANCE_DIVISOR)
                            .max(slack_bytes / SLACK_TOLERANCE_DIVISOR)
            });
            let waited_unmonitored = occupancy.is_none() && waited_ns > UNMONITORED_SETTLE_NS;
            if steady || waited_unmonitored || waited_ns > SETTLE_LIMIT_NS {
                return (occupancy, steady || waited_unmonitored);
            }
            previous = occupancy;
        }
    }
}

impl Allocations {
    pub fn new(tree: Resctrl, host: &Host, latency_limit: Duration) -> Allocations {
        let domains = host.l3_domains.clone();
        let subject = Subject::new(latency_limit);
        Allocations { tree, domains, subject, confined: None, cycle: 0, untried_ways: Vec::new() }
    }
}

impl Disturbance for Allocations {
    fn round(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()> {
        let placement = self.subject.locate(session)?;
        if self.confined.as_ref().map(|confined| confined.pid) != placement.map(|placement| placement.pid) {
            self.finish()?;
        }
        let Some(placement) = placement else { return Ok(()) };
        let confined = match &mut self.confined {
            Some(confined) => confined,
            none => none.insert(ConfinedProcess::confine(&self.tree, placement)?),
        };
        confined.guard.heartbeat()?;
        let unknown_domain = || {
            Unsupported::new(
                format!("resctrl lists no L3 domain for CPU {}", placement.cpu),
                "use --method evict",
            )
        };
        let domain = self
            .domains
            .iter()
            .find(|domain| domain.cpus.contains(&placement.cpu))
            .with_context(unknown_domain)?;
        let (mask, full_bytes) = confined
            .original
            .l3(domain.id, 16)
            .zip(confined.original_bytes.l3(domain.id, 10))
            .with_context(unknown_domain)?;
        let min_ways = self.tree.fewest_ways().unwrap_or(1);
        let all_ways = mask.count_ones();
        ensure!(
            min_ways < all_ways,
            Unsupported::new(
                "the target already has the least L3 that resctrl can give",
                "use --method evict"
            )
        );
        if self.untried_ways.is_empty() {
            self.untried_ways = WAYS
                .into_iter()
                .filter(|&ways| min_ways < ways && ways < all_ways)
                .chain([min_ways, u32::MAX])
                .collect();
            fastrand::shuffle(&mut self.untried_ways);
            self.cycle += 1;
        }
        let ways = self.untried_ways.pop().unwrap_or(all_ways).min(all_ways);
        let way_bytes = full_bytes / u64::from(all_ways);
        let allowed_bytes = if ways == all_ways { full_bytes } else { way_bytes * u64::from(ways) };

        confined.limit_ways((ways < all_ways).then_some(WayLimit { domain: domain.id, ways }))?;
        // The narrower mask slows the process from now on, so its latency is watched while it settles too.
        let mut settling = RequestTrace::begin(session, placement.pid);
        let wait = |ns| {
            settling.wait(session, ns);
            self.subject.note_latency(&settling.take_so_far(session), 0);
            !self.subject.latency.reached_limit()
        };
        let (occupied_bytes, settled) =
            confined.settle(domain.id, allowed_bytes, way_bytes / WAY_SLACK_DIVISOR, wait);
        settling.end(session);
        if self.subject.latency.reached_limit() {
            return confined.limit_ways(None);
        }
        let mut trace = RequestTrace::begin(session, placement.pid);
        let start_ns = now_ns();
        trace.wait(
            session,
            (self.subject.request_gap_ns * REQUESTS_PER_STEP).clamp(SHORTEST_STEP_NS, LONGEST_STEP_NS),
        );
        let mut traced = trace.end(session);
        self.subject.note_round(&traced, 0);
        traced.requests.retain(|request| request.start_ns > start_ns && domain.cpus.contains(&request.cpu));
        let cycle = self.cycle;
        let threads = traced.serving_threads();
        let bins = bins::by_route(&traced.requests);
        batch.observations.push(Observation::Step(Step {
            cycle,
            allowed_bytes,
            full_bytes,
            occupied_bytes,
            settled,
            threads,
            bins,
        }));

        if settled && (ways == min_ways || ways == all_ways) {
            let set_sampling = |session: &Session, on| {
                domain
                    .cpus
                    .iter()
                    .filter_map(|&cpu| session.samplers.fast_timer(cpu))
                    .for_each(|timer| timer.set_enabled(on));
            };
            let mut trace = RequestTrace::begin(session, placement.pid);
            set_sampling(session, true);
            let start_ns = now_ns();
            trace.wait(session, STACK_SAMPLING_NS);
            let period = start_ns..now_ns();
            set_sampling(session, false);
            // This wait lets the requests that were sampled end.
            trace.wait(session, STACK_SAMPLING_NS);
            let mut traced = trace.end(session);
            traced.requests.retain(|request| domain.cpus.contains(&request.cpu));
            batch.observations.push(traced.sampled_period(session, ways == min_ways, period));
        }
        Ok(())
    }

    fn describe(&self) -> Experiment {
        Experiment { latency: self.subject.latency.clone(), ..Experiment::new(Method::Resctrl) }
    }

    fn rest(&mut self) -> Result<()> {
        self.confined.as_ref().map_or(Ok(()), |confined| confined.limit_ways(None))
    }

    fn finish(&mut self) -> Result<()> {
        self.untried_ways.clear();
        self.confined.take().map_or(Ok(()), |mut confined| confined.guard.undo())
    }
}
