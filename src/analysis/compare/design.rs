//! Turns one value for each run into a difference between the sides, with its interval.
//!
//! Requests in a run share its memory layout, its compiled traces and its neighbours, and runs on a host share the host.
//! So the unit is the host where a side has several, and otherwise the run.

use super::pair::{Pair, Role};
use crate::analysis::statistics::{Spread, mean, ratio};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// A lone run is cut into this many parts, to see how much it varies within itself.
pub const PARTS: usize = 5;
/// Beyond this many runs or hosts, a verdict says that more data would not settle it.
const MOST_UNITS_ASKED: usize = 1000;

/// Where a value was measured.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub host: String,
    pub pair: Option<String>,
}

/// One run's value of one metric.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub origin: Origin,
    pub value: f64,
    /// The standard error from within the run.
    pub error: Option<f64>,
}

/// What an interval rests on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    /// Each host ran both sides.
    PairedHosts,
    Hosts,
    /// The sides took turns, or ran at the same time.
    PairedRuns,
    Runs,
    /// One run a side. The interval leaves out how runs differ.
    WithinRun,
    /// One figure a side, and no interval.
    Single,
}

impl Basis {
    pub fn units(self) -> &'static str {
        match self {
            Basis::PairedHosts => "hosts",
            Basis::Hosts => "hosts a side",
            Basis::PairedRuns => "pairs of runs",
            Basis::Runs | Basis::WithinRun | Basis::Single => "runs a side",
        }
    }
}

/// The candidate's mean less the baseline's.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    pub mean: f64,
    /// This is `None` where nothing was repeated.
    pub spread: Option<Spread>,
    pub basis: Basis,
    /// The number of runs, pairs or hosts, on the side that has fewer.
    pub units: usize,
}

/// The factor that widens a standard error for lag-1 autocorrelation, because drift carries over from one pair of runs
/// into the next.
fn serial_factor(values: &[f64], mean: f64) -> f64 {
    let count = values.len() as f64;
    let neighbours = values.windows(2).map(|pair| (pair[0] - mean) * (pair[1] - mean));
    let correlation = ratio(neighbours.sum(), values.iter().map(|value| (value - mean).powi(2)).sum());
    // Independent values give an estimate of about -1/n, so that is added back.
    (1.0 + 2.0 * correlation.map_or(0.0, |found| (found + 1.0 / count).max(0.0)) * (count - 1.0) / count)
        .sqrt()
}

fn means_by<'o>(side: &'o [Observation], key: fn(&'o Origin) -> Option<&'o str>) -> BTreeMap<&'o str, f64> {
    let mut all = BTreeMap::<_, Vec<f64>>::new();
    for (key, value) in side.iter().filter_map(|run| Some((key(&run.origin)?, run.value))) {
        all.entry(key).or_default().push(value);
    }
    all.into_iter().map(|(key, values)| (key, mean(&values))).collect()
}

pub fn mean_value(side: &[Observation]) -> f64 {
    mean(&values(side))
}

fn values(side: &[Observation]) -> Vec<f64> {
    side.iter().map(|run| run.value).collect()
}

impl Difference {
    /// Returns `None` where a side has no value.
    pub fn between(sides: &Pair<Vec<Observation>>) -> Option<Difference> {
        let hosts = sides.map(|side| means_by(side, |origin| Some(&origin.host)));
        if hosts.iter().any(|hosts| hosts.len() > 1) {
            let means = hosts.map(|hosts| hosts.values().copied().collect());
            return Difference::paired(&hosts, Basis::PairedHosts)
                .or_else(|| Difference::unpaired(means, Basis::Hosts));
        }
        if let ([base], [new]) = (&sides.baseline[..], &sides.candidate[..]) {
            let degrees_of_freedom = PARTS as f64 - 1.0;
            let spread = base
                .error
                .zip(new.error)
                .map(|(a, b)| Spread { standard_error: a.hypot(b), degrees_of_freedom });
            let basis = if spread.is_some() { Basis::WithinRun } else { Basis::Single };
            return Some(Difference { mean: new.value - base.value, spread, basis, units: 1 });
        }
        let turns = sides.map(|side| means_by(side, |origin| origin.pair.as_deref()));
        Difference::paired(&turns, Basis::PairedRuns)
            .or_else(|| Difference::unpaired(sides.map(|side| values(side)), Basis::Runs))
    }

    /// The mean of the paired differences. It needs a partner for at least three units in four.
    fn paired(means: &Pair<BTreeMap<&str, f64>>, basis: Basis) -> Option<Difference> {
        let Pair { baseline: base, candidate: new } = means;
        let differences: Vec<f64> =
            base.iter().filter_map(|(key, value)| Some(new.get(key)? - value)).collect();
        let units = Some(differences.len()).filter(|units| 4 * units >= 3 * base.len().max(new.len()))?;
        let mean = mean(&differences);
        let mut spread = Spread::of_mean(&differences)?;
        if basis == Basis::PairedRuns {
            spread.standard_error *= serial_factor(&differences, mean);
        }
        Some(Difference { mean, spread: Some(spread), basis, units })
    }

    /// Welch's interval. A side with one unit is taken to vary as the other does.
    fn unpaired(sides: Pair<Vec<f64>>, basis: Basis) -> Option<Difference> {
        let Pair { baseline, candidate } = sides;
        let units = Some(baseline.len().min(candidate.len())).filter(|&units| units > 0)?;
        let spread = match (Spread::of_mean(&baseline), Spread::of_mean(&candidate)) {
            (Some(base), Some(new)) => base.welch(new),
            (Some(many), None) | (None, Some(many)) => {
                let count = many.degrees_of_freedom + 1.0;
                Spread { standard_error: many.standard_error * (count + 1.0).sqrt(), ..many }
            }
            (None, None) => return None,
        };
        Some(Difference { mean: mean(&candidate) - mean(&baseline), spread: Some(spread), basis, units })
    }

    /// The difference of the logarithms, whose exponential is a ratio. It is `None` where a side is all zeros.
    pub fn of_logarithms(sides: &Pair<Vec<Observation>>) -> Option<Difference> {
        let has_zero = sides.iter().flatten().any(|run| run.value <= 0.0);
        let logarithms = sides.map(|side| {
            let middle = Some(mean_value(side)).filter(|&middle| middle > 0.0)?;
            // Zero has no logarithm, so the tangent at the side's mean stands in.
            let log = |value: f64| if has_zero { middle.ln() + value / middle - 1.0 } else { value.ln() };
            let convert = |run: &Observation| Observation {
                origin: run.origin.clone(),
                value: log(run.value),
                error: run.error.map(|error| error / middle),
            };
            Some(side.iter().map(convert).collect::<Vec<_>>())
        });
        Difference::between(&logarithms.both()?).filter(|found| found.mean.exp().is_normal())
    }

    pub fn interval(&self) -> Option<(f64, f64)> {
        self.spread.map(|spread| (self.mean - spread.margin(), self.mean + spread.margin()))
    }

    /// The units with which the interval would clear `limit`, if the mean and the scatter stayed as they are.
    pub fn units_to_clear(&self, limit: f64) -> Option<usize> {
        let now = self.spread?;
        let clears = |count: &usize| {
            let growth = *count as f64 / self.units as f64;
            let degrees_of_freedom = (now.degrees_of_freedom + 1.0) * growth - 1.0;
            let then = Spread { standard_error: now.standard_error / growth.sqrt(), degrees_of_freedom };
            then.margin() < (self.mean - limit).abs()
        };
        let counts: Vec<usize> = (self.units + 1..=MOST_UNITS_ASKED.max(10 * self.units)).collect();
        counts.get(counts.partition_point(|count| !clears(count))).copied()
    }
}

/// Numbers the pairs of runs, where the sides took turns. The result is in the order of `starts_ns`.
pub fn pair_by_time(starts_ns: &Pair<Vec<u64>>) -> Option<Pair<Vec<Option<usize>>>> {
    let runs_of = |role| starts_ns[role].iter().enumerate().map(move |(index, &ns)| (ns, role, index));
    let in_order: BTreeSet<_> = Role::BOTH.into_iter().flat_map(runs_of).collect();
    let mut numbers = starts_ns.map(|side| vec![None; side.len()]);
    let mut pairs = 0;
    let mut waiting: Option<(Role, usize)> = None;
    for (_, role, index) in in_order {
        waiting = match waiting {
            Some((other_role, other_index)) if other_role != role => {
                numbers[role][index] = Some(pairs);
                numbers[other_role][other_index] = Some(pairs);
                pairs += 1;
                None
            }
            _ => Some((role, index)),
        };
    }
    let most_runs = starts_ns.baseline.len().max(starts_ns.candidate.len());
    (pairs > 1 && 4 * pairs > 3 * most_runs).then_some(numbers)
}
