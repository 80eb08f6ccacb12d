//! Empties the kernel's histograms and loss counters.

use super::plan::{MAX_SAMPLERS, Plan};
use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use crate::model::{EventId, Histogram, Indirect, Loss, RouteWindow, Window};
use anyhow::Result;
use libbpf_rs::MapCore;
use memmap2::{MmapOptions, MmapRaw};
use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use types::{column, tally};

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

#[repr(C)]
pub(super) struct SharedHistogram {
    pub sum: AtomicU64,
    pub buckets: [AtomicU32; Histogram::BUCKETS],
}
const _: () = assert!(size_of::<SharedHistogram>() == size_of::<types::histogram>());

impl SharedHistogram {
    /// By swapping, so that a probe which was pre-empted while it wrote here loses nothing.
    fn take(&self) -> Histogram {
        let take =
            |count: &AtomicU32| if count.load(Relaxed) == 0 { 0 } else { count.swap(0, Relaxed).into() };
        Histogram::from_buckets(self.take_sum(), self.buckets.iter().map(take))
    }

    fn take_sum(&self) -> u64 {
        self.sum.swap(0, Relaxed)
    }
}

/// One route's histograms. `events` has the event of each meter after CPU time.
pub(super) fn take_row(row: &[SharedHistogram], events: &[EventId], knows_waiting: bool) -> RouteWindow {
    let wall_ns = row[column::COLUMN_WALL.0 as usize].take();
    let meters = &row[column::COLUMN_METERS.0 as usize..];
    let counters = events.iter().zip(&meters[1..]).map(|(&event, histogram)| (event, histogram.take()));
    RouteWindow {
        requests: wall_ns.count(),
        probe_ns: row[column::COLUMN_PROBE_NS.0 as usize].take_sum(),
        waiting_ns: Some(row[column::COLUMN_WAITING_NS.0 as usize].take_sum()).filter(|_| knows_waiting),
        untimed: row[column::COLUMN_UNTIMED.0 as usize].take_sum(),
        wall_ns,
        cpu_ns: meters[0].take(),
        counters: counters.filter(|(_, histogram)| histogram.count() > 0).collect(),
    }
}

pub struct Ledger {
    memory: MmapRaw,
    /// The event of each meter after CPU time.
    pub events: Vec<EventId>,
    pub knows_waiting: bool,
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
            knows_waiting: crate::host::kernel::counts_run_delay(),
            tallies: HashMap::new(),
        })
    }

    /// What the requests that ended since the last call cost, by the kernel's route number.
    pub fn take_routes(&self, programs: &Programs) -> Vec<(u32, RouteWindow)> {
        // SAFETY: the mapping is page-aligned, holds this many histograms, and is reached only through atomics.
        let all: &[SharedHistogram] = unsafe {
            std::slice::from_raw_parts(
                self.memory.as_ptr().cast(),
                self.memory.len() / size_of::<SharedHistogram>(),
            )
        };
        let half = programs.live_half().fetch_xor(1, SeqCst) as usize;
        let columns = (column::COLUMN_METERS.0 + programs.shape.meters) as usize;
        let used = programs.routes_used().load(SeqCst);
        let shard_size = columns * programs.shape.routes as usize;
        let shards =
            all.chunks(shard_size).skip(half * programs.shards as usize).take(programs.shards as usize);
        let rows = shards.flat_map(|shard| (0..used).zip(shard.chunks(columns)));
        let filled = rows.filter(|(_, row)| row.iter().any(|histogram| histogram.sum.load(Relaxed) != 0));
        filled.map(|(route, row)| (route, take_row(row, &self.events, self.knows_waiting))).collect()
    }

    /// A window with only its counts filled in.
    pub fn take_tallies(&mut self, programs: &Programs, cost: &ProbeCost) -> Window {
        let mut since = |index| {
            let now = programs.tally(index);
            now.saturating_sub(self.tallies.insert(index, now).unwrap_or(0))
        };
        let dropped = (0..MAX_SAMPLERS as u32)
            .map(|event| (EventId(event), since(tally::TALLY_SAMPLES_DROPPED.0 + event)));
        Window {
            dropped_samples: dropped.filter(|&(_, count)| count > 0).collect(),
            losses: LOSSES
                .iter()
                .map(|(index, loss)| (*loss, since(index.0)))
                .filter(|&(_, n)| n > 0)
                .collect(),
            sampling_ns: since(tally::TALLY_SAMPLING_NS.0),
            probe_hits: since(tally::TALLY_PROBE_HITS.0),
            probe_ns: since(tally::TALLY_PROBE_NS.0),
            indirect: Some(Indirect {
                interrupts_ns: (since(tally::TALLY_INTERRUPTS.0) as f64 * cost.interrupt_ns) as u64,
                switches_ns: cost
                    .switches_ns(since(tally::TALLY_OTHER_SWITCHES.0), since(tally::TALLY_TARGET_SWITCHES.0))
                    as u64,
                attaching_ns: 0,
            }),
            ..Window::default()
        }
    }
}
