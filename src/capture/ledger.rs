//! Drains the histograms and counters that the BPF programs fill, once for each window (about a second of a
//! recording).
//!
//! Each route, or class of requests, has a row of histograms: wall time, three plain sums, the classes of
//! status, and then one histogram for each meter. A meter is a quantity charged to requests: first CPU time,
//! then each perf counter. A tally is a per-CPU BPF counter of our own overhead or of lost data.

use super::plan::{MAX_SAMPLERS, Plan};
use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use crate::model::{EstimatedOverhead, EventId, Histogram, Loss, RouteWindow, Statuses, Window};
use anyhow::Result;
use libbpf_rs::MapCore;
use memmap2::{MmapOptions, MmapRaw};
use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use types::{column, tally};

/// The tallies that count lost data, each with the kind of loss that it is reported as.
const LOSSES: [(tally, Loss); 10] = [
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

/// A histogram in memory shared with BPF: `struct histogram` in `bpf/records.h`.
#[repr(C)]
pub(super) struct SharedHistogram {
    pub sum: AtomicU64,
    pub buckets: [AtomicU32; Histogram::BUCKETS],
}
const _: () = assert!(size_of::<SharedHistogram>() == size_of::<types::histogram>());

impl SharedHistogram {
    /// Returns the histogram and zeroes it. Each count is swapped atomically, so a probe that was pre-empted
    /// while it wrote here loses nothing.
    fn take(&self) -> Histogram {
        let take =
            |count: &AtomicU32| if count.load(Relaxed) == 0 { 0 } else { count.swap(0, Relaxed).into() };
        Histogram::from_buckets(self.take_sum(), self.buckets.iter().map(take))
    }

    fn take_sum(&self) -> u64 {
        self.sum.swap(0, Relaxed)
    }
}

/// Drains one route's row of histograms. `events` names the event of each meter after CPU time.
pub(super) fn take_row(row: &[SharedHistogram], events: &[EventId], has_run_delay: bool) -> RouteWindow {
    let wall_ns = row[column::COLUMN_WALL.0 as usize].take();
    let meters = &row[column::COLUMN_METERS.0 as usize..];
    let counters = events.iter().zip(&meters[1..]).map(|(&event, histogram)| (event, histogram.take()));
    let classes = row[column::COLUMN_STATUS.0 as usize].take();
    let in_class =
        |wanted| classes.sparse().find(|&(class, _)| class == wanted).map_or(0, |(_, count)| count);
    RouteWindow {
        statuses: Statuses {
            read: classes.count(),
            client_errors: in_class(4),
            server_errors: in_class(5),
            no_response: in_class(0),
        },
        requests: wall_ns.count(),
        probe_ns: row[column::COLUMN_PROBE_NS.0 as usize].take_sum(),
        waiting_ns: Some(row[column::COLUMN_WAITING_NS.0 as usize].take_sum()).filter(|_| has_run_delay),
        untimed: row[column::COLUMN_UNTIMED.0 as usize].take_sum(),
        wall_ns,
        cpu_ns: meters[0].take(),
        counters: counters.filter(|(_, histogram)| histogram.count() > 0).collect(),
    }
}

/// The reader of the BPF programs' histograms and tallies.
pub struct Ledger {
    /// The mapping of all histograms, indexed by half, shard, route and column.
    memory: MmapRaw,
    /// The event of each meter after CPU time.
    pub events: Vec<EventId>,
    /// Whether the kernel accounts for the time that threads wait on a run queue.
    pub has_run_delay: bool,
    /// The last reading of each tally, by its index.
    tallies: HashMap<u32, u64>,
}

impl Ledger {
    pub fn new(programs: &Programs, plan: &Plan) -> Result<Ledger> {
        let map = &programs.skeleton.maps.cl_histograms;
        let length = map.max_entries() as usize * size_of::<SharedHistogram>();
        let memory = MmapOptions::new().len(length).map_raw(map.as_fd().as_raw_fd())?;
        Ok(Ledger {
            memory,
            events: plan.counters().map(|(_, counter)| counter.event).collect(),
            has_run_delay: crate::host::kernel::counts_run_delay(),
            tallies: HashMap::new(),
        })
    }

    /// Returns the costs of the requests that ended since the last call, by BPF's number for their route. The
    /// histograms are double-buffered: BPF is switched to one half, and the other is drained.
    pub fn take_routes(&self, programs: &Programs) -> Vec<(u32, RouteWindow)> {
        // SAFETY: the mapping is page-aligned, holds this many histograms, and is reached only through
        // atomics.
        let all: &[SharedHistogram] = unsafe {
            std::slice::from_raw_parts(
                self.memory.as_ptr().cast(),
                self.memory.len() / size_of::<SharedHistogram>(),
            )
        };
        let drained_half = programs.live_half().fetch_xor(1, SeqCst) as usize;
        let columns = (column::COLUMN_METERS.0 + programs.load_options.meters) as usize;
        let routes_used = programs.routes_used().load(SeqCst);
        let shard_size = columns * programs.load_options.routes as usize;
        let shards = all
            .chunks(shard_size)
            .skip(drained_half * programs.shards as usize)
            .take(programs.shards as usize);
        let rows = shards.flat_map(|shard| (0..routes_used).zip(shard.chunks(columns)));
        let filled = rows.filter(|(_, row)| row.iter().any(|histogram| histogram.sum.load(Relaxed) != 0));
        filled.map(|(route, row)| (route, take_row(row, &self.events, self.has_run_delay))).collect()
    }

    /// Returns a window that holds only the overhead and the losses tallied since the last call.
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
                switches_ns: cost.switches_ns(
                    tally_delta(tally::TALLY_OTHER_SWITCHES.0),
                    tally_delta(tally::TALLY_TARGET_SWITCHES.0),
                ) as u64,
                attaching_ns: 0,
            }),
            ..Window::default()
        }
    }
}
