//! Turns one value for each run into a difference between the two sides (baseline and candidate), with its
//! interval. The experiment's design decides which t interval applies.
//!
//! Requests in a run share its memory layout, its JIT-compiled traces and its neighbours, and runs on a host
//! share the host, so neither is independent. The statistical unit is therefore the host where a side has
//! several, and otherwise the run.

use super::pair::{Pair, Role};
use crate::analysis::statistics::{Spread, mean, ratio};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// A lone run is cut into this many consecutive batches, whose scatter gives its standard error (the method
/// of batch means). More batches would be shorter, and so more correlated.
pub const BATCHES_PER_RUN: usize = 5;
/// The most runs or hosts that a verdict suggests, unless ten times the present number is more. Beyond that,
/// the verdict says that more data would not settle it.
const MAX_UNITS_SUGGESTED: usize = 1000;

/// Where a value was measured.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub host: String,
    /// A name shared by the baseline's run and the candidate's run that were made together or in turn.
    /// The names give the order in which the pairs ran: shorter ones first, so that 9 comes before 10.
    pub pair: Option<String>,
}

/// One run's value of one metric.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub origin: Origin,
    pub value: f64,
    /// The standard error of `value`, estimated from the variation within the run.
    pub error: Option<f64>,
}

/// The design of the experiment, which decides how an interval is computed. A side is the baseline or the
/// candidate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    /// Each host ran both sides.
    PairedHosts,
    /// The sides ran on different hosts.
    Hosts,
    /// The sides took turns, or ran at the same time.
    PairedRuns,
    /// Each side ran on one host, and the runs could not be paired.
    Runs,
    /// Each side has one run. The interval leaves out how runs differ.
    WithinRun,
    /// Each side has one figure, so there is no interval.
    Single,
}

impl Basis {
    /// The words that follow a number of units in a message.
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
    /// The standard error of `mean`. It is `None` where nothing was repeated.
    pub spread: Option<Spread>,
    pub basis: Basis,
    /// The number of runs, pairs or hosts, on the side that has fewer.
    pub units: usize,
    /// How far the method of measuring may have moved `mean`. More runs do not shrink it.
    pub bias: f64,
}

/// The factor that widens a standard error for lag-1 autocorrelation, because drift carries over from one
/// pair of runs into the next.
fn autocorrelation_factor(values: &[f64], mean: f64) -> f64 {
    let count = values.len() as f64;
    let lagged_products = values.windows(2).map(|pair| (pair[0] - mean) * (pair[1] - mean));
    let correlation = ratio(lagged_products.sum(), values.iter().map(|value| (value - mean).powi(2)).sum());
    // Independent values give an estimate of about -1/n, so that is added back.
    (1.0 + 2.0 * correlation.map_or(0.0, |found| (found + 1.0 / count).max(0.0)) * (count - 1.0) / count)
        .sqrt()
}

/// The mean of a side's values for each `key`, such as the host. Runs with no key are left out.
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
    /// Computes the difference by the design that fits the runs. Returns `None` where a side has no value.
    pub fn between(sides: &Pair<Vec<Observation>>) -> Option<Difference> {
        let hosts = sides.map(|side| means_by(side, |origin| Some(&origin.host)));
        if hosts.iter().any(|hosts| hosts.len() > 1) {
            let means = hosts.map(|hosts| hosts.values().copied().collect());
            return Difference::paired(&hosts, Basis::PairedHosts)
                .or_else(|| Difference::unpaired(means, Basis::Hosts));
        }
        if let ([base], [new]) = (&sides.baseline[..], &sides.candidate[..]) {
            let degrees_of_freedom = BATCHES_PER_RUN as f64 - 1.0;
            let spread = base
                .error
                .zip(new.error)
                .map(|(a, b)| Spread { standard_error: a.hypot(b), degrees_of_freedom });
            let basis = if spread.is_some() { Basis::WithinRun } else { Basis::Single };
            return Some(Difference { mean: new.value - base.value, spread, basis, units: 1, bias: 0.0 });
        }
        let by_pair = sides.map(|side| means_by(side, |origin| origin.pair.as_deref()));
        Difference::paired(&by_pair, Basis::PairedRuns)
            .or_else(|| Difference::unpaired(sides.map(|side| values(side)), Basis::Runs))
    }

    /// One side's own mean, which is its difference from zero. Returns `None` for a side with no value.
    pub fn from_zero(side: &[Observation]) -> Option<Difference> {
        let hosts: Vec<f64> = means_by(side, |origin| Some(&origin.host)).into_values().collect();
        let (values, basis) =
            if hosts.len() > 1 { (hosts, Basis::Hosts) } else { (values(side), Basis::Runs) };
        let (spread, basis) = match side {
            [] => return None,
            [Observation { error: None, .. }] => (None, Basis::Single),
            &[Observation { error: Some(standard_error), .. }] => {
                let degrees_of_freedom = BATCHES_PER_RUN as f64 - 1.0;
                (Some(Spread { standard_error, degrees_of_freedom }), Basis::WithinRun)
            }
            _ => (Spread::of_mean(&values), basis),
        };
        Some(Difference { mean: mean(&values), spread, basis, units: values.len(), bias: 0.0 })
    }

    /// The mean of the paired differences. It needs a partner for at least three units in four.
    fn paired(means: &Pair<BTreeMap<&str, f64>>, basis: Basis) -> Option<Difference> {
        let Pair { baseline: base, candidate: new } = means;
        let mut in_order: Vec<_> = base.iter().collect();
        if basis == Basis::PairedRuns {
            in_order.sort_by_key(|&(pair, _)| (pair.len(), pair));
        }
        let differences: Vec<f64> =
            in_order.into_iter().filter_map(|(key, value)| Some(new.get(key)? - value)).collect();
        let units = Some(differences.len()).filter(|units| 4 * units >= 3 * base.len().max(new.len()))?;
        let mean = mean(&differences);
        let mut spread = Spread::of_mean(&differences)?;
        if basis == Basis::PairedRuns {
            spread.standard_error *= autocorrelation_factor(&differences, mean);
        }
        Some(Difference { mean, spread: Some(spread), basis, units, bias: 0.0 })
    }

    /// Welch's interval. A side with one unit is taken to vary as the other does.
    fn unpaired(sides: Pair<Vec<f64>>, basis: Basis) -> Option<Difference> {
        let Pair { baseline, candidate } = sides;
        let units = Some(baseline.len().min(candidate.len())).filter(|&units| units > 0)?;
        let spread = match (Spread::of_mean(&baseline), Spread::of_mean(&candidate)) {
            (Some(base), Some(new)) => base.welch(new),
            (Some(repeated), None) | (None, Some(repeated)) => {
                let count = repeated.degrees_of_freedom + 1.0;
                Spread { standard_error: repeated.standard_error * (count + 1.0).sqrt(), ..repeated }
            }
            (None, None) => return None,
        };
        Some(Difference {
            mean: mean(&candidate) - mean(&baseline),
            spread: Some(spread),
            basis,
            units,
            bias: 0.0,
        })
    }

    /// The difference of the logarithms, whose exponential is a ratio. Returns `None` where a side is all
    /// zeros.
    pub fn of_logarithms(sides: &Pair<Vec<Observation>>) -> Option<Difference> {
        let has_zero = sides.iter().flatten().any(|run| run.value <= 0.0);
        let logarithms = sides.map(|side| {
            let side_mean = Some(mean_value(side)).filter(|&side_mean| side_mean > 0.0)?;
            // Zero has no logarithm. If any value is zero, all use the tangent at their side's mean.
            let log =
                |value: f64| if has_zero { side_mean.ln() + value / side_mean - 1.0 } else { value.ln() };
            let convert = |run: &Observation| Observation {
                origin: run.origin.clone(),
                value: log(run.value),
                error: run.error.map(|error| error / side_mean),
            };
            Some(side.iter().map(convert).collect::<Vec<_>>())
        });
        Difference::between(&logarithms.both()?).filter(|found| found.mean.exp().is_normal())
    }

    /// The ends of the 95% interval.
    pub fn interval(&self) -> Option<(f64, f64)> {
        self.spread
            .map(|spread| spread.margin() + self.bias)
            .map(|margin| (self.mean - margin, self.mean + margin))
    }

    /// The number of runs, pairs or hosts with which the interval would exclude `limit`, if the mean and the
    /// scatter stayed as they are.
    pub fn units_to_clear(&self, limit: f64) -> Option<usize> {
        let current = self.spread?;
        let clears = |count: &usize| {
            let growth = *count as f64 / self.units as f64;
            let degrees_of_freedom = (current.degrees_of_freedom + 1.0) * growth - 1.0;
            let projected =
                Spread { standard_error: current.standard_error / growth.sqrt(), degrees_of_freedom };
            projected.margin() + self.bias < (self.mean - limit).abs()
        };
        let counts: Vec<usize> = (self.units + 1..=MAX_UNITS_SUGGESTED.max(10 * self.units)).collect();
        counts.get(counts.partition_point(|count| !clears(count))).copied()
    }
}

/// Pairs each run with an adjacent run of the other side, and gives each run its pair's number, in the order
/// of `starts_ns`. Returns `None` unless the sides took turns: there must be several pairs, covering over
/// three quarters of each side's runs.
pub fn pair_by_time(starts_ns: &Pair<Vec<u64>>) -> Option<Pair<Vec<Option<usize>>>> {
    let runs_of = |role| starts_ns[role].iter().enumerate().map(move |(index, &ns)| (ns, role, index));
    let in_order: BTreeSet<_> = Role::BOTH.into_iter().flat_map(runs_of).collect();
    let mut numbers = starts_ns.map(|side| vec![None; side.len()]);
    let mut pairs = 0;
    let mut unpaired_run: Option<(Role, usize)> = None;
    for (_, role, index) in in_order {
        unpaired_run = match unpaired_run {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbered_pairs_keep_their_order_without_padding() {
        let interval = |label: fn(u32) -> String| {
            let side = |drift: f64| {
                let observe = |pair| Observation {
                    origin: Origin { pair: Some(label(pair)), ..Origin::default() },
                    value: drift * f64::from(pair),
                    error: None,
                };
                (1..=24).map(observe).collect()
            };
            Difference::between(&Pair { baseline: side(0.0), candidate: side(1.0) }).unwrap().interval()
        };
        assert_eq!(interval(|pair| format!("run-{pair}")), interval(|pair| format!("run-{pair:02}")));
    }
}
