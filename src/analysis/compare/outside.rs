//! Turns "outside" figures, which another tool measured and a CSV file supplies, into observations to
//! compare. Each row of the file counts as one run.

use super::design::{Observation, Origin};
use super::pair::{Pair, Role};
use super::{Key, Observations, Side};
use crate::analysis::statistics::ratio;
use crate::cost::metrics::{EFFICIENCIES, Efficiency, THROUGHPUT};
use crate::model::{Gauge, OutsideFigure};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;

/// Whether a figure is a relative change: a percentage that has a sign, or is zero. A spreadsheet drops the
/// sign of +62%, but still leaves the baseline at 0%.
fn is_change(figure: &OutsideFigure) -> bool {
    figure.amount.unit == "%" && (figure.amount.signed || figure.amount.value == 0.0)
}

/// The figure as a number that can be divided by others of its metric, so that +62% becomes 1.62. `first` is
/// the metric's first figure on either side, which sets the unit. `change` is any of its figures that is
/// written as a relative change.
fn comparable_value(
    figure: &OutsideFigure,
    first: &OutsideFigure,
    change: Option<&OutsideFigure>,
) -> Result<f64> {
    let (OutsideFigure { place, metric, amount, .. }, unit) = (figure, figure.amount.unit.as_str());
    let value = match change {
        Some(_) if unit == "%" => 1.0 + amount.value / 100.0,
        Some(change) => {
            ensure!(
                unit.is_empty() && [0.0, 1.0].contains(&amount.value),
                "{place}: `{metric}` is an amount here and a change at {}; give all as one or the other",
                change.place
            );
            1.0
        }
        None => {
            ensure!(
                unit == first.amount.unit,
                "{place}: `{metric}` is in `{unit}` here and in `{}` at {}; use one unit",
                first.amount.unit,
                first.place
            );
            amount.value / if unit == "%" && metric == Gauge::Utilisation.name() { 100.0 } else { 1.0 }
        }
    };
    ensure!(
        value >= 0.0,
        "{place}: `{metric}` is below zero, so it has no ratio; write a change with its % sign"
    );
    Ok(value)
}

/// Adds both sides' outside figures to `into`. Efficiencies, such as requests per watt, are derived where a
/// row has their inputs and does not give them itself.
pub fn observe(sides: Pair<&Side>, into: &mut Observations) -> Result<()> {
    let (mut first, mut changes) = (BTreeMap::new(), BTreeMap::new());
    for &figure in sides.iter().flat_map(|side| &side.figures) {
        first.entry(&figure.metric).or_insert(figure);
        changes.extend(is_change(figure).then_some((&figure.metric, figure)));
    }
    for role in Role::BOTH {
        // Rows with equal labels are repeats. Each metric's values keep the file's order, so that the values
        // of one repeat share an index.
        let mut rows = BTreeMap::<_, BTreeMap<&str, Vec<f64>>>::new();
        for figure in &sides[role].figures {
            let value =
                comparable_value(figure, first[&figure.metric], changes.get(&figure.metric).copied())?;
            rows.entry((&figure.labels, &figure.route, figure.band))
                .or_default()
                .entry(&figure.metric)
                .or_default()
                .push(value);
        }
        for ((labels, route, band), mut metrics) in rows {
            for Efficiency { name, gauge, .. } in EFFICIENCIES {
                let pairs = metrics
                    .get(THROUGHPUT)
                    .zip(metrics.get(gauge.name()))
                    .filter(|(rates, used)| rates.len() == used.len());
                let derived = pairs.map(|(rates, used)| {
                    rates.iter().zip(used).filter_map(|(&rate, &used)| ratio(rate, used)).collect()
                });
                derived.into_iter().for_each(|values| _ = metrics.entry(name).or_insert(values));
            }
            let origin = Origin {
                host: labels.get("host").cloned().unwrap_or_default(),
                pair: labels.get("pair").cloned(),
            };
            for (name, values) in metrics {
                let key = Key { route: route.clone(), name: name.into(), band, outside: true };
                into.entry(key).or_default()[role].extend(values.into_iter().map(|value| Observation {
                    origin: origin.clone(),
                    value,
                    error: None,
                }));
            }
        }
    }
    Ok(())
}
