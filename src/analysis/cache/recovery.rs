//! Lines up the rounds of an eviction experiment: what the first request cost, the second, and so on.

use super::rounds::Rounds;
use crate::analysis::statistics::{Weighted, median, ratio};
use crate::model::{Bin, Recording, Rejection, Round};
use std::collections::BTreeMap;

/// A round needs this many requests, because its later ones give the cost with a warm cache.
const FEWEST_REQUESTS: u64 = 8;
/// The most that a pre-emption was seen to cost the request that it interrupts, apart from cache.
const PREEMPTION_NS: f64 = 100e3;
/// A route has a ratio at a position only if this many rounds had it there.
const FEWEST_SIGHTINGS: usize = 4;
/// A route has a cold ratio only if it was seen this early after the evictions.
const FIRST_POSITIONS: usize = 8;

/// A number of requests, with what they cost in all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub requests: f64,
    pub cost_ns: f64,
    pub fills: Option<f64>,
}

impl Tally {
    pub fn add(&mut self, bin: &Bin) {
        let before = if self.requests == 0.0 { Some(0.0) } else { self.fills };
        self.fills = before.zip(bin.fills).map(|(all, more)| all + more as f64);
        self.requests += f64::from(bin.requests);
        self.cost_ns += bin.net_ns();
    }

    pub fn each_ns(&self) -> f64 {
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
struct Step<'r> {
    all: Tally,
    /// What the same requests cost in the second half of the round, when the cache has refilled.
    warm_ns: f64,
    ratios: Vec<(&'r str, f64)>,
}

/// The requests that followed one eviction, in a round whose eviction is known to have worked.
#[derive(Debug)]
pub struct Recovery<'r> {
    /// What the interrupted requests spent on fetching lines again.
    interrupted_ns: f64,
    interrupted_fills: Option<f64>,
    steps: BTreeMap<u16, Step<'r>>,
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
        let warm_ns = |bin: &Bin| Some(warm.get(name(bin))?.each_ns() * f64::from(bin.requests));
        let mut steps = BTreeMap::<u16, Step>::new();
        for (bin, warm_ns) in round.recovery.iter().filter_map(|bin| Some((bin, warm_ns(bin)?))) {
            let step = steps.entry(bin.position).or_default();
            step.all.add(bin);
            step.warm_ns += warm_ns;
            step.ratios.push((name(bin), bin.net_ns() / warm_ns));
        }
        let first = steps.get(&0).filter(|_| requests >= FEWEST_REQUESTS)?;

        // The pre-emption's own cost is not cache, and the next whole request shows how much of the rest can be.
        let own: f64 = round.interrupted.iter().filter_map(|bin| Some(bin.net_ns() - warm_ns(bin)?)).sum();
        Some(Recovery {
            interrupted_ns: own.min(first.all.cost_ns - first.warm_ns).max(own - PREEMPTION_NS).max(0.0),
            interrupted_fills: round.interrupted.iter().map(|bin| Some(bin.fills? as f64)).sum(),
            steps,
            warm,
        })
    }
}

pub struct SortedRounds<'r> {
    /// The rounds in which our own test data, the canary, shows that the caches were emptied.
    pub proved: Vec<&'r Round>,
    pub timed: Vec<Recovery<'r>>,
}

/// Picks the rounds that can be used, and counts in `tally` what became of each.
pub fn sort_rounds<'r>(recordings: &[&'r Recording], tally: &mut Rounds) -> SortedRounds<'r> {
    let (mut proved, mut timed): (Vec<&Round>, Vec<Recovery>) = Default::default();
    for (recording, round) in recordings.iter().flat_map(|&r| r.rounds.iter().map(move |round| (r, round))) {
        tally.add_pause(round.burst_ns);
        *match round.rejected {
            Some(Rejection::TargetRan) => &mut tally.target_ran,
            Some(Rejection::RecordsLost) => &mut tally.records_lost,
            Some(Rejection::Moved) => &mut tally.moved,
            None if !round.canary.proves_eviction() => &mut tally.not_evicted,
            None => {
                proved.push(round);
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
    SortedRounds { proved, timed }
}

/// What has happened since the eviction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub requests: f64,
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
pub struct Column<'r> {
    pub ratio: f64,
    /// Each route's ratio, weighed by the number of rounds behind it.
    pub routes: BTreeMap<&'r str, Weighted>,
    pub middle: Progress,
    pub end: Progress,
}

#[derive(Default)]
struct Cells<'r> {
    ratios: Vec<f64>,
    routes: BTreeMap<&'r str, Vec<f64>>,
    middles: Vec<Progress>,
    ends: Vec<Progress>,
}

pub fn columns<'r>(rounds: &[&Recovery<'r>]) -> Vec<Column<'r>> {
    let mut table = BTreeMap::<u16, Cells>::new();
    for round in rounds {
        let mut so_far =
            Progress { requests: 0.0, excess_ns: round.interrupted_ns, fills: round.interrupted_fills };
        for (&position, step) in &round.steps {
            let after = |part: f64| Progress {
                requests: so_far.requests + part * step.all.requests,
                excess_ns: so_far.excess_ns + part * (step.all.cost_ns - step.warm_ns),
                fills: so_far.fills.zip(step.all.fills).map(|(before, more)| before + part * more),
            };
            let cells = table.entry(position).or_default();
            cells.ratios.extend(ratio(step.all.cost_ns, step.warm_ns));
            step.ratios.iter().for_each(|&(route, ratio)| cells.routes.entry(route).or_default().push(ratio));
            cells.middles.push(after(0.5));
            so_far = after(1.0);
            cells.ends.push(so_far);
        }
    }
    let column = |cells: Cells<'r>| {
        let seen = cells.routes.into_iter().filter(|(_, ratios)| ratios.len() >= FEWEST_SIGHTINGS);
        Some(Column {
            ratio: median(cells.ratios)?,
            routes: seen
                .filter_map(|(route, ratios)| {
                    Some((route, Weighted { weight: ratios.len() as f64, value: median(ratios)? }))
                })
                .collect(),
            middle: Progress::median(&cells.middles)?,
            end: Progress::median(&cells.ends)?,
        })
    };
    table.into_values().take_while(|cells| 2 * cells.ratios.len() > rounds.len()).map_while(column).collect()
}

/// The cost of the first whole request after an eviction over its recovered cost, for one route or for all.
pub fn cold_ratio(columns: &[Column], route: Option<&str>) -> Option<f64> {
    let ratio =
        |column: &Column| route.map_or(Some(column.ratio), |route| Some(column.routes.get(route)?.value));
    columns.iter().take(FIRST_POSITIONS).find_map(ratio)
}
