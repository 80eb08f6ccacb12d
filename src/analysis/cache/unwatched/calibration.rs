//! Calibrates the host during an eviction experiment: what a miss costs, and how much cache the host really
//! gives.
//!
//! Each *round* is one eviction. The *canary* is a pointer chase in the profiler's own memory, timed before
//! and after the eviction. A dense canary has adjacent lines, and a sparse one has lines too far apart for a
//! miss to fetch another. A *rung* is the load latency in one of a series of ever larger buffers.

use crate::analysis::statistics::{interpolate, median};
use crate::model::{Estimate, Round, Rung};
use std::collections::BTreeMap;

pub const LINE_BYTES: f64 = 64.0;
/// The cost of a sparse line over that of a dense one, for a recording with no sparse canary. It is the
/// largest such factor that was seen.
const ASSUMED_SPARSE_FACTOR: f64 = 1.8;

/// The extra time that a line costs when it must be fetched again.
pub struct Penalty {
    /// The refill of each size of dense canary, in order of total time. There is at least one.
    dense: Vec<Refill>,
    /// The extra time for each line of the sparse canary.
    sparse_ns: Option<f64>,
}

/// The extra time that a canary took to come back into cache.
struct Refill {
    total_ns: f64,
    per_line_ns: f64,
}

impl Penalty {
    /// The caller must pass only rounds whose evictions are known to have worked.
    pub fn of(rounds: &[&Round]) -> Option<Penalty> {
        let mut dense = BTreeMap::<u64, Vec<f64>>::new();
        let mut sparse = Vec::new();
        for canary in rounds.iter().map(|round| round.canary) {
            if canary.sparse { &mut sparse } else { dense.entry(canary.bytes).or_default() }
                .push(canary.refill.into());
        }
        let refill = |(bytes, refills): (u64, Vec<f64>)| {
            let per_line_ns = median(refills).filter(|&ns| ns > 0.0)?;
            Some(Refill { total_ns: per_line_ns * bytes as f64 / LINE_BYTES, per_line_ns })
        };
        let mut dense: Vec<_> = dense.into_iter().filter_map(refill).collect();
        dense.sort_by(|a, b| a.total_ns.total_cmp(&b.total_ns));
        (!dense.is_empty()).then(|| Penalty { dense, sparse_ns: median(sparse) })
    }

    /// The extra nanoseconds for a line, interpolated between the canaries whose total refill time is nearest
    /// to `excess_ns`.
    pub fn per_line(&self, excess_ns: f64) -> f64 {
        let points = self.dense.iter().map(|refill| (refill.total_ns, refill.per_line_ns));
        interpolate(points, excess_ns).unwrap_or(self.dense[self.dense.len() - 1].per_line_ns)
    }

    /// The extra nanoseconds for a line of sparse data, which is the most that a line costs.
    pub fn per_sparse_line(&self, excess_ns: f64) -> f64 {
        let dense_ns = self.per_line(excess_ns);
        self.sparse_ns.map_or(ASSUMED_SPARSE_FACTOR * dense_ns, |sparse_ns| sparse_ns.max(dense_ns))
    }
}

/// The cache that the host really gives: the buffer size at which loads began to miss, interpolated between
/// the rungs on either side.
pub fn host_cache(rounds: &[&Round]) -> Option<Estimate> {
    let missing_ns =
        f64::from(Rung::MISS_THRESHOLD) * median(rounds.iter().map(|round| round.canary.flushed.into()))?;
    let mut rungs = BTreeMap::<u64, Vec<f64>>::new();
    for rung in rounds.iter().filter_map(|round| round.rung) {
        rungs.entry(rung.bytes).or_default().push(rung.load_ns.into());
    }
    let rungs: Vec<_> =
        rungs.into_iter().filter_map(|(bytes, times)| Some((bytes as f64, median(times)?))).collect();
    let hits = rungs.iter().take_while(|&&(_, load_ns)| load_ns < missing_ns).count();
    let (low, low_ns) = *rungs.get(hits.checked_sub(1)?)?;
    Some(rungs.get(hits).map_or(Estimate::new(low, low, low), |&(high, high_ns)| {
        Estimate::new(low * (high / low).powf((missing_ns - low_ns) / (high_ns - low_ns)), low, high)
    }))
}

/// The time of a hit over that of a miss. No amount of cache can cut a request's cost by a larger factor.
pub fn best_case_ratio(rounds: &[&Round]) -> Option<f64> {
    median(rounds.iter().map(|round| (round.canary.hot / round.canary.evicted).into()))
}
