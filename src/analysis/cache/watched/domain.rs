//! Works out one worker's misses when it shares an L3 with the other workers of its domain, and an L2 with
//! the other threads of its core.
//!
//! A *footprint* is the distinct bytes touched in a given CPU time, on a grid of time *steps*. The footprints
//! of programs that share a cache add at equal times (Xiang and others, "HOTL", ASPLOS 2013). While one of n
//! workers runs for a time t, so do the others. Together they touch n times its private footprint of t, and
//! the shared footprint of n times t. An nth of that is a footprint like a lone thread's, to be read at an
//! nth of the cache.

use super::footprint::{Footprint, step_at};
use super::miss_curve::MissCurve;
use super::parts::Split;
use crate::analysis::statistics::ratio;
use crate::profiles::Domain;

/// The state of a full cache, as one worker sees it.
#[derive(Clone, Copy)]
pub struct Fill {
    /// The lines that the worker misses in each nanosecond of CPU time as recorded.
    pub miss_rate: f64,
    /// The share of those misses that are of shared data.
    pub shared_share: f64,
    /// The worker's CPU time in which the cache fills.
    pub ns: f64,
    /// The number of workers that fill it.
    pub workers: f64,
    /// The worker's even share of the cache.
    pub even_bytes: f64,
    /// The cache that serves the worker: its even share, and the shared data in the others' shares.
    pub thread_bytes: f64,
}

/// The data that each worker has, in one Monte Carlo draw of the model.
pub struct Workers<'w> {
    pub data: &'w Split,
    /// A lone thread's curve, which says how the data goes on beyond the end of its footprint.
    pub curve: &'w MissCurve,
    /// The size of an ideal LRU cache that misses as often as a real one, over the real one's size.
    pub usable_share: f64,
}

impl Workers<'_> {
    /// The factor by which the footprint could still grow: the resident memory over the footprint's last
    /// size.
    fn room(&self) -> f64 {
        ratio(self.curve.resident_bytes, self.curve.footprint.end_bytes()).map_or(1.0, |room| room.max(1.0))
    }

    /// The shared bytes that are touched in `ns`. The summed time of many workers soon passes the end of the
    /// measured footprint. Beyond that end, new lines are taken to come as fast as they did there, until the
    /// data's share of the resident memory is used.
    fn shared_bytes(&self, shared: &Footprint, ns: f64) -> f64 {
        let beyond_bytes = shared.last_slope() * (ns - shared.end_ns()).max(0.0);
        (shared.bytes_at(ns) + beyond_bytes).min(self.room() * shared.end_bytes())
    }

    /// One worker's share of the footprint that this many have together in `part` of the data.
    fn per_worker(&self, part: &Split, workers: f64) -> Split {
        let shared = Footprint::from_fn(part.shared.steps(), |ns| {
            self.shared_bytes(&part.shared, workers * ns) / workers
        });
        Split { private: part.private.clone(), shared }
    }

    /// One worker's even share of the L2 and L3. L3 holds what L2 evicts, so the two add. But each core's L2
    /// has its own copy of shared data, and all those copies count once.
    fn even_bytes(&self, domain: &Domain) -> f64 {
        let Domain { l2_bytes, l3_bytes, workers, workers_per_core } = *domain;
        let in_core = self.per_worker(self.data, workers_per_core);
        let l2_each = self.usable_share * l2_bytes / workers_per_core;
        let shared_each = in_core.shared.bytes_at(in_core.private.plus(&in_core.shared).ns_to(l2_each));
        l2_each - shared_each * (1.0 - workers_per_core / workers) + self.usable_share * l3_bytes / workers
    }

    pub fn fill(&self, domain: &Domain) -> Fill {
        let (workers, even_bytes) = (domain.workers, self.even_bytes(domain));
        let each = self.per_worker(self.data, workers);
        let curve = MissCurve {
            footprint: each.private.plus(&each.shared),
            resident_bytes: self.room()
                * (self.data.private.end_bytes() + self.data.shared.end_bytes() / workers),
            tail_exponent: self.curve.tail_exponent,
        };
        let ns = curve.footprint.ns_to(even_bytes);
        let step = step_of(&each, ns);
        Fill {
            miss_rate: curve.at(even_bytes),
            shared_share: ratio(each.shared.slope(step), curve.footprint.slope(step)).unwrap_or(0.0),
            ns,
            workers,
            even_bytes,
            thread_bytes: (even_bytes + (workers - 1.0) * each.shared.bytes_at(ns)) / self.usable_share,
        }
    }

    /// The misses in each nanosecond that are of one part of the data.
    pub fn miss_rate_of(&self, part: &Split, fill: &Fill) -> f64 {
        let slope = |data: &Split| {
            let each = self.per_worker(data, fill.workers);
            let step = step_of(&each, fill.ns);
            each.private.slope(step) + each.shared.slope(step)
        };
        ratio(fill.miss_rate * slope(part), slope(self.data)).unwrap_or(0.0)
    }
}

/// The step that holds a time, or else the last.
fn step_of(data: &Split, ns: f64) -> usize {
    step_at(ns).min(data.private.steps() - 1)
}
