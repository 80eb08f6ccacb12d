//! Steps one process through allocations of L3, in a resctrl group of our own.

pub mod journal;
mod schemata;
mod tree;

pub use tree::Resctrl;

use super::subject::{Place, RequestTrace, Subject};
use super::{Disturbance, bins};
use crate::capture::session::Session;
use crate::host::clock::now_ns;
use crate::model::{Batch, Experiment, Host, L3Domain, Method, Observation, Pid, Step, Unsupported};
use crate::target::process;
use anyhow::{Context, Result, ensure};
use journal::{Guard, Journal};
use schemata::Schemata;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

/// The numbers of L3 ways to try. They are finest at the small end, where the generations differ. The process's own
/// allocation is added.
const WAYS: [u32; 6] = [0, 1, 2, 4, 8, 12];
const SETTLE_POLL_NS: u64 = 20_000_000;
const SETTLE_LIMIT_NS: u64 = 1_500_000_000;
/// How long to wait after a change of allocation where occupancy can't be read.
const BLIND_SETTLE_NS: u64 = 300_000_000;
/// Each allocation is timed for about this many requests, within these times.
const REQUESTS_PER_STEP: u64 = 1000;
const SHORTEST_STEP_NS: u64 = 100_000_000;
const LONGEST_STEP_NS: u64 = 400_000_000;
const SAMPLED_NS: u64 = 20_000_000;

/// The target process, while its threads are in our resctrl group.
struct Held {
    pid: Pid,
    guard: Guard,
    /// The process's allocation before the experiment. `sizes` gives the same in bytes.
    own: Schemata,
    sizes: Schemata,
}

pub struct Allocations {
    tree: Resctrl,
    domains: Vec<L3Domain>,
    subject: Subject,
    held: Option<Held>,
    cycle: u32,
    /// The numbers of ways that this cycle has yet to try.
    ways: Vec<u32>,
}

impl Held {
    fn take(tree: &Resctrl, place: Place) -> Result<Held> {
        // Users of resctrl take this lock, by convention, so as not to change it at the same time.
        let root = File::open(&tree.root)?;
        ensure!(
            (0..20).any(|_| journal::try_lock(&root) || {
                std::thread::sleep(Duration::from_millis(100));
                false
            }),
            Unsupported::new("another program holds resctrl's lock", "wait for it, or use --method evict")
        );
        let home = tree
            .control_groups()
            .into_iter()
            .find(|group| tree.tasks(group).contains(&place.tid))
            .unwrap_or_default();
        let giver = if home.as_os_str().is_empty() { tree.owner_of_cpu(place.cpu) } else { home.clone() };
        let name = giver.to_string_lossy();
        let mode = tree.read(&giver, "mode").unwrap_or_default();
        ensure!(!name.starts_with("cachelens-"), "another experiment has this process; wait for it to end");
        ensure!(
            mode != "exclusive",
            Unsupported::new(
                format!("the target's resctrl group /{name} is exclusive, so no other may use its ways"),
                "use --method evict"
            )
        );
        let own = tree.schemata(&giver, "schemata")?;
        let sizes = tree.schemata(&giver, "size")?;
        // Threads that were given another allocation keep it.
        let mut threads = process::threads(place.pid);
        let at_home = tree.tasks(&home);
        threads.retain(|tid| at_home.contains(tid));
        let mut monitor_groups = BTreeMap::new();
        for group in tree.monitor_groups(&home) {
            let members = tree.tasks(&group).into_iter().filter(|tid| threads.contains(tid));
            monitor_groups.extend(members.map(|tid| (tid, group.clone())));
        }

        let group = PathBuf::from(format!("cachelens-{}", std::process::id()));
        let guard = Guard::new(Journal { tree: tree.clone(), group: group.clone(), home, monitor_groups })?;
        fs::create_dir(tree.root.join(&group)).map_err(|error| tree.refused("make a group", &error))?;
        let held = Held { pid: place.pid, guard, own, sizes };
        held.allow(u32::MAX)?;
        for tid in threads {
            match tree.write(&group, "tasks", &format!("{tid}\n")) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                    Err(tree.refused("move a thread", &error))?
                }
                _ => {}
            }
        }
        Ok(held)
    }

    fn allow(&self, ways: u32) -> Result<()> {
        let Journal { tree, group, .. } = &self.guard.journal;
        let written = tree.write(group, "schemata", &self.own.with_ways(ways));
        Ok(written.map_err(|error| tree.refused("set the allocation", &error))?)
    }

    /// Waits until occupancy is steady within the allocation, because a mask limits only new lines. Returns the last
    /// occupancy, and whether it settled.
    fn settle(
        &self,
        domain: u32,
        allowed_bytes: u64,
        slack_bytes: u64,
        mut wait: impl FnMut(u64),
    ) -> (Option<u64>, bool) {
        let Journal { tree, group, .. } = &self.guard.journal;
        let (start_ns, mut before) = (now_ns(), None);
        loop {
            wait(SETTLE_POLL_NS);
            let now = tree.occupancy(group, domain);
            let waited_ns = now_ns() - start_ns;
            let steady = now.zip(before).is_some_and(|(now, before): (u64, u64)| {
                now <= allowed_bytes + slack_bytes && now.abs_diff(before) <= (now / 50).max(slack_bytes / 4)
            });
            let blind = now.is_none() && waited_ns > BLIND_SETTLE_NS;
            if steady || blind || waited_ns > SETTLE_LIMIT_NS {
                return (now, steady || blind);
            }
            before = now;
        }
    }
}

impl Allocations {
    pub fn new(tree: Resctrl, host: &Host, latency_limit: Duration) -> Allocations {
        let domains = host.l3_domains.clone();
        let subject = Subject::new(latency_limit);
        Allocations { tree, domains, subject, held: None, cycle: 0, ways: Vec::new() }
    }
}

impl Disturbance for Allocations {
    fn round(&mut self, session: &mut Session, found: &mut Batch) -> Result<()> {
        let place = self.subject.locate(session)?;
        if self.held.as_ref().map(|held| held.pid) != place.map(|place| place.pid) {
            self.finish()?;
        }
        let Some(place) = place else { return Ok(()) };
        let held = match &mut self.held {
            Some(held) => held,
            none => none.insert(Held::take(&self.tree, place)?),
        };
        held.guard.beat()?;
        let unknown = || {
            Unsupported::new(
                format!("resctrl lists no L3 domain for CPU {}", place.cpu),
                "use --method evict",
            )
        };
        let domain =
            self.domains.iter().find(|domain| domain.cpus.contains(&place.cpu)).with_context(unknown)?;
        let (mask, full_bytes) =
            held.own.l3(domain.id, 16).zip(held.sizes.l3(domain.id, 10)).with_context(unknown)?;
        let fewest = self.tree.fewest_ways().unwrap_or(1);
        let all = mask.count_ones();
        ensure!(
            fewest < all,
            Unsupported::new(
                "the target already has the least L3 that resctrl can give",
                "use --method evict"
            )
        );
        if self.ways.is_empty() {
            self.ways = WAYS
                .into_iter()
                .filter(|&ways| fewest < ways && ways < all)
                .chain([fewest, u32::MAX])
                .collect();
            fastrand::shuffle(&mut self.ways);
            self.cycle += 1;
        }
        let ways = self.ways.pop().unwrap_or(all).min(all);
        let way_bytes = full_bytes / u64::from(all);
        let allowed_bytes = if ways == all { full_bytes } else { way_bytes * u64::from(ways) };

        held.allow(if ways == all { u32::MAX } else { ways })?;
        let wait = |ns| {
            std::thread::sleep(Duration::from_nanos(ns));
            session.wait(Duration::ZERO);
        };
        let (occupied_bytes, settled) = held.settle(domain.id, allowed_bytes, way_bytes / 4, wait);
        let mut trace = RequestTrace::begin(session, place.pid);
        let start_ns = now_ns();
        trace.wait(
            session,
            (self.subject.gap_ns * REQUESTS_PER_STEP).clamp(SHORTEST_STEP_NS, LONGEST_STEP_NS),
        );
        let mut seen = trace.end(session);
        self.subject.review(&seen, 0);
        seen.requests.retain(|request| request.start_ns > start_ns && domain.cpus.contains(&request.cpu));
        let cycle = self.cycle;
        let threads = seen.threads();
        let bins = bins::by_route(&seen.requests);
        found.observations.push(Observation::Step(Step {
            cycle,
            allowed_bytes,
            full_bytes,
            occupied_bytes,
            settled,
            threads,
            bins,
        }));

        if settled && (ways == fewest || ways == all) {
            let switch = |session: &Session, on| {
                domain
                    .cpus
                    .iter()
                    .filter_map(|&cpu| session.samplers.fast_timer(cpu))
                    .for_each(|timer| timer.set_enabled(on));
            };
            let mut trace = RequestTrace::begin(session, place.pid);
            switch(session, true);
            let start_ns = now_ns();
            trace.wait(session, SAMPLED_NS);
            let spell = start_ns..now_ns();
            switch(session, false);
            // This wait lets the requests that were sampled end.
            trace.wait(session, SAMPLED_NS);
            let mut seen = trace.end(session);
            seen.requests.retain(|request| domain.cpus.contains(&request.cpu));
            found.observations.push(seen.sampled(session, ways == fewest, spell));
        }
        Ok(())
    }

    fn describe(&self) -> Experiment {
        Experiment { latency: self.subject.latency.clone(), ..Experiment::new(Method::Resctrl) }
    }

    fn rest(&mut self) -> Result<()> {
        self.held.as_ref().map_or(Ok(()), |held| held.allow(u32::MAX))
    }

    fn finish(&mut self) -> Result<()> {
        self.ways.clear();
        self.held.take().map_or(Ok(()), |mut held| held.guard.undo())
    }
}
