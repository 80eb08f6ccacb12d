//! Drains the histograms and counters that the BPF programs fill, once for each window (about a second of a
//! recording).
//!
//! Each route, or class of requests, has a row: some sums, histograms of latency, and then one histogram for
//! each meter. A meter is a quantity charged to requests: first CPU time, then each perf counter. Each shard
//! (the CPUs of an L3 domain) has its own copy of the rows. A tally is a per-CPU BPF counter, mostly of our
//! own overhead or of lost data.

use super::plan::{MAX_SAMPLERS, Plan};
use super::probe_cost::ProbeCost;
use super::programs::{LoadOptions, MAX_SHARDS, Programs, types};
use crate::model::{
    Blocker, EstimatedOverhead, EventId, Histogram, Host, Loss, RouteWindow, Statuses, Window, Witness,
};
use anyhow::Result;
use libbpf_rs::MapCore;
use memmap2::{MmapOptions, MmapRaw};
use std::collections::HashMap;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use types::{column, tally};

/// No response, 1xx to 5xx, and anything higher.
const STATUS_CLASSES: usize = 7;

/// The tallies that count lost data, each with the kind of loss that it is reported as.
const LOSSES: [(tally, Loss); 11] = [
    (tally::TALLY_PEER_TABLE_FULL, Loss::PeerTableFull),
    (tally::TALLY_RULE_UNDECIDED, Loss::RuleUndecided),
    (tally::TALLY_WORKER_TABLE_FULL, Loss::WorkerTableFull),
    (tally::TALLY_RING_FULL, Loss::RingFull),
    (tally::TALLY_REQUEST_TABLE_FULL, Loss::RequestTableFull),
    (tally::TALLY_PROCESS_TABLE_FULL, Loss::ProcessTableFull),
    (tally::TALLY_NO_START, Loss::NoStart),
    (tally::TALLY_NO_END, Loss::NoEnd),
    (tally::TALLY_ROUTE_UNREADABLE, Loss::RouteUnreadable),
    (tally::TALLY_ROUTE_TABLE_FULL, Loss::RouteTableFull),
    (tally::TALLY_COUNTER_DISCARDED, Loss::CounterDiscarded),
];

/// A histogram in memory shared with BPF: `struct histogram` in `bpf/shared/totals.h`.
#[repr(C)]
pub(super) struct SharedHistogram {
    pub sum: AtomicU64,
    pub buckets: [AtomicU32; Histogram::BUCKETS],
}
const _: () = assert!(size_of::<SharedHistogram>() == size_of::<types::histogram>());

/// Returns the sum of the shards' copies of a histogram, and zeroes them. Each count is swapped atomically, so a probe
/// that was pre-empted while it wrote here loses nothing.
fn take_histogram<'h>(copies: impl Iterator<Item = &'h SharedHistogram>) -> Histogram {
    let (mut sum, mut counts) = (0u64, [0u64; Histogram::BUCKETS]);
    for copy in copies {
        sum = sum.saturating_add(copy.sum.swap(0, Relaxed));
        for (total, count) in
            counts.iter_mut().zip(&copy.buckets).filter(|(_, count)| count.load(Relaxed) != 0)
        {
            *total += u64::from(count.swap(0, Relaxed));
        }
    }
    Histogram::from_buckets(sum, counts)
}

/// A route's sums in memory shared with BPF: `struct route_sums` in `bpf/shared/totals.h`.
#[derive(Default)]
#[repr(C)]
pub(super) struct SharedSums {
    probe_ns: AtomicU64,
    waiting_ns: AtomicU64,
    untimed: AtomicU64,
    queue_ns: AtomicU64,
    statuses: [AtomicU64; STATUS_CLASSES],
    blocked_ns: [AtomicU64; Blocker::ALL.len()],
}
const _: () = assert!(size_of::<SharedSums>() == size_of::<types::route_sums>());

/// One shard's copy of a route's row.
pub(super) struct Row<'m> {
    pub sums: &'m SharedSums,
    pub histograms: &'m [SharedHistogram],
}

impl Row<'_> {
    fn is_used(&self) -> bool {
        let sums = self.histograms.iter().map(|histogram| &histogram.sum);
        sums.chain([&self.sums.untimed]).any(|sum| sum.load(Relaxed) != 0)
    }
}

/// Drains the copies of one route's row. `events` names the event of each meter after CPU time.
pub(super) fn take_rows(rows: &[Row], events: &[EventId], has_run_delay: bool) -> RouteWindow {
    let take = |field: &dyn Fn(&SharedSums) -> &AtomicU64| {
        rows.iter().fold(0, |all: u64, row| all.saturating_add(field(row.sums).swap(0, Relaxed)))
    };
    let histogram = |index: u32| take_histogram(rows.iter().map(|row| &row.histograms[index as usize]));
    let wall_ns = histogram(column::COLUMN_WALL.0);
    let counters =
        events.iter().zip(column::COLUMN_METERS.0 + 1..).map(|(&event, index)| (event, histogram(index)));
    let by_class: [u64; STATUS_CLASSES] = std::array::from_fn(|class| take(&|sums| &sums.statuses[class]));
    let blocked_ns = Blocker::ALL.map(|blocker| (blocker, take(&|sums| &sums.blocked_ns[blocker as usize])));
    RouteWindow {
        statuses: Statuses {
            read: by_class.iter().sum(),
            client_errors: by_class[4],
            server_errors: by_class[5],
            no_response: by_class[0],
        },
        requests: wall_ns.count(),
        probe_ns: take(&|sums| &sums.probe_ns),
        waiting_ns: Some(take(&|sums| &sums.waiting_ns)).filter(|_| has_run_delay),
        untimed: take(&|sums| &sums.untimed),
        wall_ns,
        client_ns: histogram(column::COLUMN_CLIENT.0),
        queue_ns: take(&|sums| &sums.queue_ns),
        blocked_ns: blocked_ns.into_iter().filter(|&(_, ns)| ns > 0).collect(),
        cpu_ns: histogram(column::COLUMN_METERS.0),
        counters: counters.filter(|(_, histogram)| histogram.count() > 0 || histogram.sum() > 0).collect(),
    }
}

/// The number of copies of the histograms and the ring buffer that a host needs: one for each L3 domain.
pub fn shard_count(host: &Host) -> u32 {
    host.l3_domains.len().clamp(1, MAX_SHARDS) as u32
}

/// An array of a BPF map's values, in memory that is shared with the running programs.
struct SharedArray<Value>(MmapRaw, PhantomData<Value>);

impl<Value> SharedArray<Value> {
    /// # Safety
    /// `Value` must consist of atomic integers, and have the layout of the map's values.
    unsafe fn map(map: &impl MapCore) -> Result<SharedArray<Value>> {
        let length = map.max_entries() as usize * size_of::<Value>();
        Ok(SharedArray(MmapOptions::new().len(length).map_raw(map.as_fd().as_raw_fd())?, PhantomData))
    }

    fn values(&self) -> &[Value] {
        // SAFETY: the mapping is page-aligned, holds this many values, and is reached only through atomics.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<Value>()) }
    }
}

/// The reader of the BPF programs' histograms and tallies.
pub struct Ledger {
    /// The sums, indexed by half, shard and route.
    sums: SharedArray<SharedSums>,
    /// The histograms, indexed by half, shard, route and column.
    histograms: SharedArray<SharedHistogram>,
    /// The event of each meter after CPU time.
    pub events: Vec<EventId>,
    /// Whether the kernel accounts for the time that threads wait on a run queue.
    pub has_run_delay: bool,
    /// The last reading of each tally, by its index.
    tallies: HashMap<u32, u64>,
}

impl Ledger {
    pub fn new(programs: &Programs, plan: &Plan, host: &Host) -> Result<Ledger> {
        for (index, domain) in (0..).zip(&host.l3_domains) {
            let slots = domain.cpus.iter().filter_map(|&cpu| programs.cpu_shards().get(cpu as usize));
            slots.for_each(|slot| slot.store(index % programs.load_options.shards, Relaxed));
        }
        let maps = &programs.skeleton.maps;
        // SAFETY: both types hold only atomics, and their sizes are checked against BPF's where they are defined.
        let (sums, histograms) =
            unsafe { (SharedArray::map(&maps.cl_sums)?, SharedArray::map(&maps.cl_histograms)?) };
        Ok(Ledger {
            sums,
            histograms,
            events: plan.counters().map(|(_, counter)| counter.event).collect(),
            has_run_delay: crate::host::kernel::counts_run_delay(),
            tallies: HashMap::new(),
        })
    }

    /// Returns the costs of the requests that ended since the last call, by BPF's number for their route. The
    /// histograms are double-buffered: BPF is switched to one half, and the other is drained.
    pub fn take_routes(&self, programs: &Programs) -> Vec<(u32, RouteWindow)> {
        let LoadOptions { shards, routes, meters, .. } = programs.load_options;
        let drained_half = programs.live_half().fetch_xor(1, SeqCst);
        let columns = (column::COLUMN_METERS.0 + meters) as usize;
        let routes_used = programs.routes_used().load(SeqCst).min(routes);
        let take = |route| {
            let row = |shard| {
                let index = ((drained_half * shards + shard) * routes + route) as usize;
                Row {
                    sums: &self.sums.values()[index],
                    histograms: &self.histograms.values()[index * columns..][..columns],
                }
            };
            let used: Vec<_> = (0..shards).map(row).filter(Row::is_used).collect();
            (!used.is_empty()).then(|| (route, take_rows(&used, &self.events, self.has_run_delay)))
        };
        (0..routes_used).filter_map(take).collect()
    }

    /// Returns a window that holds only what was tallied since the last call: the overhead, the losses, and
    /// the `Witness` counts that cross-check the accounting of requests.
    pub fn take_tallies(&mut self, programs: &Programs, cost: &ProbeCost) -> Window {
        let mut tally_delta = |index| {
            let now = programs.tally(index);
            now.saturating_sub(self.tallies.insert(index, now).unwrap_or(0))
        };
        let dropped = (0..MAX_SAMPLERS as u32)
            .map(|event| (EventId(event), tally_delta(tally::TALLY_SAMPLES_DROPPED.0 + event)));
        Window {
            dropped_samples: dropped.filter(|&(_, count)| count > 0).collect(),
            losses: LOSSES
                .iter()
                .map(|(index, loss)| (*loss, tally_delta(index.0)))
                .filter(|&(_, n)| n > 0)
                .collect(),
            sampling_ns: tally_delta(tally::TALLY_SAMPLING_NS.0),
            probe_hits: tally_delta(tally::TALLY_PROBE_HITS.0),
            probe_ns: tally_delta(tally::TALLY_PROBE_NS.0),
            indirect: Some(EstimatedOverhead {
                interrupts_ns: (tally_delta(tally::TALLY_INTERRUPTS.0) as f64 * cost.interrupt_ns) as u64,
                switches_ns: cost.host_wide_ns(|runs| tally_delta(runs.0)) as u64,
                stall_watch_ns: (tally_delta(tally::TALLY_STALL_WATCH_RUNS.0) as f64 * cost.hook_ns) as u64,
                attaching_ns: 0,
            }),
            witness: Some(Witness {
                request_lines: tally_delta(tally::TALLY_REQUEST_LINES.0),
                encrypted_turns: tally_delta(tally::TALLY_ENCRYPTED_TURNS.0),
                every_request_hits: Some(tally_delta(tally::TALLY_EVERY_REQUEST_HITS.0)),
                ..Witness::default()
            }),
            ..Window::default()
        }
    }
}
