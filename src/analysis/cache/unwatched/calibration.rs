//! What our own test data, the canary, showed of the host: the cost of a miss, and the cache that it really gives.

use crate::analysis::statistics::{interpolate, median};
use crate::model::{Estimate, Round, Rung};
use std::collections::BTreeMap;

pub const LINE_BYTES: f64 = 64.0;
/// The most that sparse data was seen to multiply a line's cost by. It serves for a recording with no sparse canary.
const USUAL_SPARSE_COST: f64 = 1.8;

/// The extra time that a line costs when it must be fetched again.
pub struct Penalty {
    /// What each size of dense canary took, least in all first. There is at least one.
    dense: Vec<Refill>,
    sparse_ns: Option<f64>,
}

/// The extra time that a canary took to come back into cache.
struct Refill {
    in_all_ns: f64,
    per_line_ns: f64,
}

impl Penalty {
    /// Takes only rounds whose evictions are known to have worked.
    pub fn of(rounds: &[&Round]) -> Option<Penalty> {
        let mut dense = BTreeMap::<u64, Vec<f64>>::new();
        let mut sparse = Vec::new();
        for canary in rounds.iter().map(|round| round.canary) {
            if canary.sparse { &mut sparse } else { dense.entry(canary.bytes).or_default() }
                .push(canary.refill.into());
        }
        let refill = |(bytes, refills): (u64, Vec<f64>)| {
            let per_line_ns = median(refills).filter(|&ns| ns > 0.0)?;
            Some(Refill { in_all_ns: per_line_ns * bytes as f64 / LINE_BYTES, per_line_ns })
        };
        let mut dense: Vec<_> = dense.into_iter().filter_map(refill).collect();
        dense.sort_by(|a, b| a.in_all_ns.total_cmp(&b.in_all_ns));
        (!dense.is_empty()).then(|| Penalty { dense, sparse_ns: median(sparse) })
    }

    /// The extra nanoseconds for a line, from the canaries whose extra time in all is nearest to `excess_ns`.
    pub fn per_line(&self, excess_ns: f64) -> f64 {
        let points = self.dense.iter().map(|refill| (refill.in_all_ns, refill.per_line_ns));
        interpolate(points, excess_ns).unwrap_or(self.dense[self.dense.len() - 1].per_line_ns)
    }

    /// The most that a line costs.
    pub fn per_sparse_line(&self, excess_ns: f64) -> f64 {
        let dense_ns = self.per_line(excess_ns);
        self.sparse_ns.map_or(USUAL_SPARSE_COST * dense_ns, |sparse_ns| sparse_ns.max(dense_ns))
    }
}

/// The buffer size at which our own loads began to miss, interpolated between the two sizes that were timed on either
/// side of it.
pub fn host_cache(rounds: &[&Round]) -> Option<Estimate> {
    let missing_ns =
        f64::from(Rung::MISSING) * median(rounds.iter().map(|round| round.canary.flushed.into()))?;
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

/// The time of a hit over that of a miss. No amount of cache can bring a cost below this share of itself.
pub fn best_case(rounds: &[&Round]) -> Option<f64> {
    median(rounds.iter().map(|round| (round.canary.hot / round.canary.evicted).into()))
}
