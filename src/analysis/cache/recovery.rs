//! Measures how requests recover after their cache is evicted.
//!
//! A *round* is one eviction and the requests that follow it. A request's *position* is its place in that
//! order, and a `Bin` holds one route's requests at one position. Medians over the rounds at each position
//! give the recovery curve. A *ratio* is a cost over the warm cost, which the second half of the same round
//! gives.

use super::rounds::Rounds;
use crate::analysis::statistics::{Weighted, median, ratio};
use crate::model::{Bin, Recording, Rejection, Round};
use std::collections::BTreeMap;

/// A round needs this many requests, so that its second half has at least four to give the warm cost.
const MIN_REQUESTS: u64 = 8;
/// The most that a pre-emption was seen to cost the request that it interrupts, apart from cache.
const PREEMPTION_NS: f64 = 100e3;
/// A route has a ratio at a position only if it was there in this many rounds, so that one outlier can't set
/// the median.
const MIN_ROUTE_ROUNDS: usize = 4;
/// A route has a cold ratio only if it was seen within this many positions of the evictions. A larger number
/// would cover rarer routes, but would time them in a cache that has partly refilled.
const FIRST_POSITIONS: usize = 8;

/// A number of requests, with what they cost in all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub requests: f64,
    pub cost_ns: f64,
    /// The lines fetched from beyond L3, if a PMU counter covered every request.
    pub fills: Option<f64>,
}

impl Tally {
    pub fn add(&mut self, bin: &Bin) {
        let before = if self.requests == 0.0 { Some(0.0) } else { self.fills };
        self.fills = before.zip(bin.fills).map(|(all, more)| all + more as f64);
        self.requests += f64::from(bin.requests);
        self.cost_ns += bin.net_ns();
    }

    pub fn mean_ns(&self) -> f64 {
        self.cost_ns / self.requests
    }
}

/// The tally of one route, or with `None` those of all routes.
pub fn tallies_of<'t>(
    routes: &'t BTreeMap<&str, Tally>,
    route: Option<&str>,
) -> impl Iterator<Item = &'t Tally> {
    routes.iter().filter(move |(name, _)| route.is_none_or(|route| route == **name)).map(|(_, tally)| tally)
}

/// The requests at one position of one round.
#[derive(Debug, Default)]
struct PositionCost<'r> {
    all: Tally,
    /// What the same requests cost in the second half of the round, when the cache has refilled.
    warm_ns: f64,
    /// Each route's cost at this position over its warm cost.
    ratios: Vec<(&'r str, f64)>,
}

/// The requests that followed one eviction, in a round whose eviction is known to have worked.
#[derive(Debug)]
pub struct Recovery<'r> {
    /// What the interrupted requests spent on fetching lines again.
    interrupted_ns: f64,
    interrupted_fills: Option<f64>,
    by_position: BTreeMap<u16, PositionCost<'r>>,
    /// Each route's requests in the second half of the round.
    pub warm: BTreeMap<&'r str, Tally>,
}

impl<'r> Recovery<'r> {
    /// Returns `None` if the round had too few requests.
    pub fn of(round: &Round, recording: &'r Recording) -> Option<Recovery<'r>> {
        let name = |bin: &Bin| recording.routes[bin.route].as_str();
        let requests: u64 = round.recovery.iter().map(|bin| u64::from(bin.requests)).sum();
        let (mut warm, mut taken) = (BTreeMap::<_, Tally>::new(), 0);
        for bins in round.recovery.chunk_by(|a, b| a.position == b.position).rev() {
            if taken >= requests / 2 {
                break;
            }
            bins.iter().for_each(|bin| warm.entry(name(bin)).or_default().add(bin));
            taken += bins.iter().map(|bin| u64::from(bin.requests)).sum::<u64>();
        }
        let warm_ns = |bin: &Bin| Some(warm.get(name(bin))?.mean_ns() * f64::from(bin.requests));
        let mut by_position = BTreeMap::<u16, PositionCost>::new();
        for (bin, warm_ns) in round.recovery.iter().filter_map(|bin| Some((bin, warm_ns(bin)?))) {
            let at_position = by_position.entry(bin.position).or_default();
            at_position.all.add(bin);
            at_position.warm_ns += warm_ns;
            at_position.ratios.push((name(bin), bin.net_ns() / warm_ns));
        }
        let first = by_position.get(&0).filter(|_| requests >= MIN_REQUESTS)?;

        // Part of the interrupted requests' extra time is the pre-emption itself. The part due to cache is
        // taken as no more than the first whole request's extra time, unless that leaves the pre-emption more
        // than `PREEMPTION_NS`.
        let interrupted_excess_ns: f64 =
            round.interrupted.iter().filter_map(|bin| Some(bin.net_ns() - warm_ns(bin)?)).sum();
        Some(Recovery {
            interrupted_ns: interrupted_excess_ns
                .min(first.all.cost_ns - first.warm_ns)
                .max(interrupted_excess_ns - PREEMPTION_NS)
                .max(0.0),
            interrupted_fills: round.interrupted.iter().map(|bin| Some(bin.fills? as f64)).sum(),
            by_position,
            warm,
        })
    }
}

pub struct ClassifiedRounds<'r> {
    /// The rounds whose eviction worked, as shown by timing the canary, a buffer of the profiler's own.
    pub verified: Vec<&'r Round>,
    /// The recoveries of those verified rounds that timed enough requests.
    pub timed: Vec<Recovery<'r>>,
}

/// Picks the rounds that can be used, and counts the outcome of every round in `tally`.
pub fn classify_rounds<'r>(recordings: &[&'r Recording], tally: &mut Rounds) -> ClassifiedRounds<'r> {
    let (mut verified, mut timed): (Vec<&Round>, Vec<Recovery>) = Default::default();
    for (recording, round) in recordings.iter().flat_map(|&r| r.rounds.iter().map(move |round| (r, round))) {
        tally.add_pause(round.burst_ns);
        *match round.rejected {
            Some(Rejection::TargetRan) => &mut tally.target_ran,
            Some(Rejection::RecordsLost) => &mut tally.records_lost,
            Some(Rejection::Moved) => &mut tally.moved,
            Some(Rejection::CutShort) => &mut tally.cut_short,
            None if !round.canary.proves_eviction() => &mut tally.not_evicted,
            None => {
                verified.push(round);
                match Recovery::of(round, recording) {
                    Some(recovery) => {
                        timed.push(recovery);
                        &mut tally.used
                    }
                    None if round.untimed => &mut tally.untimed,
                    None => &mut tally.too_few_requests,
                }
            }
        } += 1;
    }
    ClassifiedRounds { verified, timed }
}

/// Running totals since the eviction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub requests: f64,
    /// The CPU time beyond what the same requests take with a warm cache.
    pub excess_ns: f64,
    pub fills: Option<f64>,
}

impl Progress {
    fn median(all: &[Progress]) -> Option<Progress> {
        Some(Progress {
            requests: median(all.iter().map(|at| at.requests))?,
            excess_ns: median(all.iter().map(|at| at.excess_ns))?.max(0.0),
            // A counter that counted nothing at all is not working.
            fills: median(all.iter().filter_map(|at| at.fills)).filter(|&fills| fills > 0.0),
        })
    }
}

/// The medians over the rounds at one position, which is a request's place in the order after the eviction.
pub struct PositionMedians<'r> {
    pub ratio: f64,
    /// Each route's ratio, weighed by the number of rounds behind it.
    pub routes: BTreeMap<&'r str, Weighted>,
    /// The running totals halfway through this position's requests.
    pub middle: Progress,
    /// The running totals after this position's requests.
    pub end: Progress,
}

/// Every round's values at one position, before their medians are taken.
#[derive(Default)]
struct PositionValues<'r> {
    ratios: Vec<f64>,
    routes: BTreeMap<&'r str, Vec<f64>>,
    middles: Vec<Progress>,
    ends: Vec<Progress>,
}

/// The medians at each position, for as far as more than half of the rounds reached.
pub fn medians_by_position<'r>(rounds: &[&Recovery<'r>]) -> Vec<PositionMedians<'r>> {
    let mut table = BTreeMap::<u16, PositionValues>::new();
    for round in rounds {
        let mut so_far =
            Progress { requests: 0.0, excess_ns: round.interrupted_ns, fills: round.interrupted_fills };
        for (&position, at_position) in &round.by_position {
            let after = |part: f64| Progress {
                requests: so_far.requests + part * at_position.all.requests,
                excess_ns: so_far.excess_ns + part * (at_position.all.cost_ns - at_position.warm_ns),
                fills: so_far.fills.zip(at_position.all.fills).map(|(before, more)| before + part * more),
            };
            let values = table.entry(position).or_default();
            values.ratios.extend(ratio(at_position.all.cost_ns, at_position.warm_ns));
            at_position
                .ratios
                .iter()
                .for_each(|&(route, ratio)| values.routes.entry(route).or_default().push(ratio));
            values.middles.push(after(0.5));
            so_far = after(1.0);
            values.ends.push(so_far);
        }
    }
    let medians = |values: PositionValues<'r>| {
        let seen = values.routes.into_iter().filter(|(_, ratios)| ratios.len() >= MIN_ROUTE_ROUNDS);
        Some(PositionMedians {
            ratio: median(values.ratios)?,
            routes: seen
                .filter_map(|(route, ratios)| {
                    Some((route, Weighted { weight: ratios.len() as f64, value: median(ratios)? }))
                })
                .collect(),
            middle: Progress::median(&values.middles)?,
            end: Progress::median(&values.ends)?,
        })
    };
    table
        .into_values()
        .take_while(|values| 2 * values.ratios.len() > rounds.len())
        .map_while(medians)
        .collect()
}

/// The cost of the first whole request after an eviction over its recovered cost, for one route or for all.
pub fn cold_ratio(positions: &[PositionMedians], route: Option<&str>) -> Option<f64> {
    let ratio = |medians: &PositionMedians| {
        route.map_or(Some(medians.ratio), |route| Some(medians.routes.get(route)?.value))
    };
    positions.iter().take(FIRST_POSITIONS).find_map(ratio)
}
