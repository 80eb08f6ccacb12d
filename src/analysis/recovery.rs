//! Turns rounds of eviction and recovery into a curve of cost against cache. `docs/sensitivity.md` has the method.

use super::penalty::{self, LINE_BYTES};
use super::statistics::{median, ratio};
use crate::model::{Bin, Canary, Rejection, Round};
use std::collections::BTreeMap;

/// An evicted canary must be about as slow as a flushed one, and flushing must make a difference at all.
const EVICTED_OVER_FLUSHED: f32 = 0.8;
const FLUSHED_OVER_HOT: f32 = 1.5;
/// A round needs a tail to be compared with.
const FEWEST_REQUESTS: u64 = 8;
/// The most that a pre-emption was seen to cost the request that it interrupts, apart from cache.
const PREEMPTION_NS: f64 = 100e3;
/// The excess cost at which the cache counts as refilled.
const RECOVERED: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    NotEvicted,
    TargetRan,
    RecordsLost,
    TooFewRequests,
}

/// The requests at one position of one round.
#[derive(Clone, Copy, Debug, Default)]
struct Step {
    requests: f64,
    cost_ns: f64,
    /// What the same requests cost in the round's recovered tail.
    warm_ns: f64,
}

/// A round that proved its eviction.
#[derive(Debug)]
pub struct Recovery {
    canary: Canary,
    /// What the interrupted requests spent on fetching lines again.
    interrupted_ns: f64,
    steps: BTreeMap<u16, Step>,
}

fn net_ns(bin: &Bin) -> f64 {
    bin.cpu_ns.saturating_sub(bin.probe_ns).max(1) as f64
}

/// The mean cost of each route in the second half of the round.
fn warm_costs(bins: &[Bin], requests: u64) -> BTreeMap<u32, f64> {
    let (mut sums, mut taken, mut position) = (BTreeMap::<u32, (f64, f64)>::new(), 0, None);
    for bin in bins.iter().rev() {
        if taken >= requests / 2 && position != Some(bin.position) {
            break;
        }
        let (cost, count) = sums.entry(bin.route).or_default();
        (*cost, *count) = (*cost + net_ns(bin), *count + f64::from(bin.requests));
        (taken, position) = (taken + u64::from(bin.requests), Some(bin.position));
    }
    sums.into_iter().map(|(route, (cost, count))| (route, cost / count)).collect()
}

impl Recovery {
    pub fn of(round: &Round) -> Result<Recovery, Fault> {
        match round.rejected {
            Some(Rejection::TargetRan) => return Err(Fault::TargetRan),
            Some(Rejection::RecordsLost) => return Err(Fault::RecordsLost),
            None => {}
        }
        let proved = round.canary.evicted >= EVICTED_OVER_FLUSHED * round.canary.flushed
            && round.canary.flushed > FLUSHED_OVER_HOT * round.canary.hot
            && round.canary.evicted.is_finite()
            && round.canary.hot > 0.0;
        if !proved {
            return Err(Fault::NotEvicted);
        }
        let requests = round.recovery.iter().map(|bin| u64::from(bin.requests)).sum();
        let warm = warm_costs(&round.recovery, requests);
        let mut steps = BTreeMap::<u16, Step>::new();
        for (bin, warm_ns) in round.recovery.iter().filter_map(|bin| Some((bin, warm.get(&bin.route)?))) {
            let step = steps.entry(bin.position).or_default();
            step.requests += f64::from(bin.requests);
            step.cost_ns += net_ns(bin);
            step.warm_ns += warm_ns * f64::from(bin.requests);
        }
        let first = steps.get(&0).filter(|_| requests >= FEWEST_REQUESTS).ok_or(Fault::TooFewRequests)?;

        // The pre-emption's own cost is not cache, and the next whole request shows how much of the rest can be.
        let excess = round.interrupted.iter().filter_map(|bin| Some(net_ns(bin) - warm.get(&bin.route)?));
        let (own, next) = (excess.sum::<f64>(), first.cost_ns - first.warm_ns);
        Ok(Recovery {
            canary: round.canary,
            interrupted_ns: own.min(next).max(own - PREEMPTION_NS).max(0.0),
            steps,
        })
    }

    /// The extra time by the middle of each step, and by its end.
    fn refetched(&self) -> impl Iterator<Item = (u16, f64, f64)> {
        let mut so_far = self.interrupted_ns;
        self.steps.iter().map(move |(&position, step)| {
            let before = so_far;
            so_far += step.cost_ns - step.warm_ns;
            (position, (before + so_far) / 2.0, so_far)
        })
    }
}

/// Cost against cache, with sizes as time alone gives them.
#[derive(Debug)]
pub struct Curve {
    /// Bytes and cost ratio. Sizes rise, ratios fall, and the last is the working set at a ratio of 1.
    points: Vec<(f64, f64)>,
    pub cold_ratio: f64,
    pub working_set_bytes: f64,
    /// The extra time for each line fetched again.
    pub penalty_ns: f64,
    /// False if requests were still getting cheaper when the rounds ended.
    pub levelled: bool,
}

/// The medians, over the rounds, of one position.
struct Column {
    /// Since the eviction, these included.
    requests: f64,
    ratio: f64,
    middle_ns: f64,
    end_ns: f64,
}

fn columns(rounds: &[&Recovery]) -> Vec<Column> {
    let mut cells: BTreeMap<u16, Vec<[f64; 4]>> = BTreeMap::new();
    for round in rounds {
        let mut requests = 0.0;
        for (step, (position, middle, end)) in round.steps.values().zip(round.refetched()) {
            requests += step.requests;
            cells
                .entry(position)
                .or_default()
                .extend(ratio(step.cost_ns, step.warm_ns).map(|r| [requests, r, middle, end]));
        }
    }
    let column = |cells: &Vec<[f64; 4]>| {
        let at = |field: usize| median(cells.iter().map(|cell| cell[field]));
        Some(Column { requests: at(0)?, ratio: at(1)?, middle_ns: at(2)?, end_ns: at(3)? })
    };
    cells.values().take_while(|cells| 2 * cells.len() > rounds.len()).map_while(column).collect()
}

impl Curve {
    pub fn fit(rounds: &[&Recovery]) -> Option<Curve> {
        let columns = columns(rounds);
        let (cold_ratio, last) = (columns.first()?.ratio, columns.last()?);
        let level = 1.0 + RECOVERED * (cold_ratio - 1.0).clamp(0.0, 1.0);
        let knee = columns.iter().find(|column| column.ratio <= level).unwrap_or(last).requests;
        let horizon =
            columns.iter().position(|column| column.requests >= 2.0 * knee).unwrap_or(columns.len() - 1);
        let excess_ns = columns[horizon].end_ns.max(0.0);
        let penalty_ns = penalty::per_line(rounds.iter().map(|round| round.canary), excess_ns)?;
        let size = |ns: f64| ns / penalty_ns * LINE_BYTES;
        let working_set_bytes = size(excess_ns);

        let mut points: Vec<(f64, f64)> = vec![(0.0, cold_ratio.max(1.0))];
        for column in columns.iter().take_while(|column| column.requests <= knee) {
            let (bytes, ratio) = points[points.len() - 1];
            if (bytes..working_set_bytes).contains(&size(column.middle_ns)) {
                points.push((size(column.middle_ns), column.ratio.clamp(1.0, ratio)));
            }
        }
        points.push((working_set_bytes, 1.0));
        Some(Curve {
            points,
            cold_ratio,
            working_set_bytes,
            penalty_ns,
            levelled: 2.0 * knee <= last.requests,
        })
    }

    pub fn at(&self, bytes: f64) -> f64 {
        let inside = self.points.windows(2).find(|pair| bytes < pair[1].0);
        inside.map_or(1.0, |pair| {
            let ((x0, y0), (x1, y1)) = (pair[0], pair[1]);
            y0 + (y1 - y0) * ((bytes - x0) / (x1 - x0)).clamp(0.0, 1.0)
        })
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Requests of `loads` uniform random loads over `bytes`, with 100 ns for a miss and 5 ns for a hit.
    pub fn simulated_round(bytes: f64, loads: f64, random: &mut fastrand::Rng) -> Round {
        let (lines, mut cached) = (bytes / LINE_BYTES, 0.0);
        let drift = 0.8 + 0.4 * random.f64();
        let mut request = |position| {
            let fetched = (lines - cached) * (1.0 - (-loads / lines).exp());
            cached += fetched;
            let cpu_ns = (5.0 * loads * drift + 100.0 * fetched) * (0.98 + 0.04 * random.f64());
            Bin { position, route: 0, requests: 1, cpu_ns: cpu_ns as u64 + 900, probe_ns: 900 }
        };
        Round {
            burst_ns: 1,
            rejected: None,
            canary: Canary { bytes: 1 << 20, hot: 5.0, evicted: 105.0, flushed: 100.0, refill: 100.0 },
            interrupted: Vec::new(),
            recovery: (0..200).map(&mut request).collect(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..crate::testing::seeded() })]

        #[test]
        fn random_loads_give_their_size_and_the_closed_form(kib in 256.0..2048.0, share in 0.1..0.3, seed: u64) {
            let (bytes, mut random) = (kib * 1024.0, fastrand::Rng::with_seed(seed));
            let round = |_| Recovery::of(&simulated_round(bytes, bytes / 64.0 * share, &mut random)).unwrap();
            let rounds: Vec<_> = (0..21).map(round).collect();
            let curve = Curve::fit(&rounds.iter().collect::<Vec<_>>()).unwrap();
            prop_assert!(curve.levelled && (curve.working_set_bytes / bytes - 1.0).abs() < 0.03);
            prop_assert!((curve.at(bytes / 2.0) / 11.0 - 1.0).abs() < 0.15);
        }
    }

    #[test]
    fn a_round_whose_canary_stayed_warm_is_refused() {
        let round = simulated_round(1e6, 1e3, &mut fastrand::Rng::with_seed(1));
        for evicted in [40.0, f32::NAN] {
            let canary = Canary { evicted, ..round.canary };
            assert_eq!(Recovery::of(&Round { canary, ..round.clone() }).err(), Some(Fault::NotEvicted));
        }
    }
}
