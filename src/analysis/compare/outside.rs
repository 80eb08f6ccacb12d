//! Turns "outside" figures, which another tool measured, into observations to compare. Each row of a
//! spreadsheet counts as one run.

use super::design::{Observation, Origin};
use super::notation::Notation;
use super::pair::{Pair, Role};
use super::{Key, Observations, Side};
use crate::analysis::statistics::ratio;
use crate::cost::metrics::{EFFICIENCIES, Efficiency, THROUGHPUT};
use crate::model::{OutsideFigure, Setting};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

/// The labels under which runs are not repeats of each other, such as a load or a payload. Pooling those runs
/// would let a gain under one condition hide a loss under another.
///
/// A label is a condition if it varies within the baseline and the candidate shares one of its values, unless
/// it is known to describe a run or a host.
fn conditions<'f>(sides: Pair<&Side<'f>>) -> Vec<&'f String> {
    let values = sides.map(|side| {
        let mut by_label = BTreeMap::<&String, BTreeSet<String>>::new();
        for (label, value) in side.figures.iter().flat_map(|figure| &figure.labels) {
            by_label.entry(label).or_default().insert(value.to_lowercase());
        }
        by_label
    });
    let descriptions = [
        &["host", "generation"][..],
        &Setting::NAMES,
        &OutsideFigure::RUN_LABELS,
        &OutsideFigure::TIME_LABELS,
        &OutsideFigure::OUTCOME_LABELS,
        &OutsideFigure::NOTE_LABELS,
    ]
    .concat();
    let is_condition = |(label, own): &(&&String, &BTreeSet<String>)| {
        let is_shared = values.candidate.get(*label).is_some_and(|others| !own.is_disjoint(others));
        own.len() > 1 && is_shared && !descriptions.contains(&label.as_str())
    };
    values.baseline.iter().filter(is_condition).map(|(&label, _)| label).collect()
}

/// Each metric's values in a set of rows with equal labels. The values keep the file's order, so that those
/// of one row share an index. A run that has no value has `None`.
type Repeats<'f> = BTreeMap<&'f str, Vec<Option<f64>>>;

/// Adds each efficiency, such as requests per watt, that the rows have the inputs of and do not give
/// themselves.
fn derive_efficiencies(metrics: &mut Repeats) {
    for Efficiency { name, gauge, .. } in EFFICIENCIES {
        let inputs = metrics.get(THROUGHPUT).zip(metrics.get(gauge.name()));
        if let Some((rates, used)) = inputs.filter(|(rates, used)| rates.len() == used.len()) {
            let derived = rates.iter().zip(used).map(|(&rate, &used)| ratio(rate?, used?)).collect();
            metrics.entry(name).or_insert(derived);
        }
    }
}

/// Adds both sides' outside figures to `into`.
pub fn observe(sides: Pair<&Side>, into: &mut Observations) -> Result<()> {
    let mut by_metric = BTreeMap::<&str, Pair<Vec<&OutsideFigure>>>::new();
    for role in Role::BOTH {
        for &figure in &sides[role].figures {
            by_metric.entry(&figure.metric).or_default()[role].push(figure);
        }
    }
    let notations = by_metric.iter().map(|(&metric, figures)| Ok((metric, Notation::of(metric, figures)?)));
    let notations: BTreeMap<&str, Notation> = notations.collect::<Result<_>>()?;
    let conditions = conditions(sides);

    for role in Role::BOTH {
        let mut rows = BTreeMap::<_, Repeats>::new();
        for figure in &sides[role].figures {
            let repeats = rows.entry((&figure.labels, &figure.route, &figure.band)).or_default();
            repeats.entry(&figure.metric).or_default().push(notations[figure.metric.as_str()].value(figure)?);
        }
        for ((labels, route, band), mut metrics) in rows {
            derive_efficiencies(&mut metrics);
            let origin = Origin {
                host: labels.get("host").cloned().unwrap_or_default(),
                pair: labels.get("pair").cloned(),
            };
            let describe = |&label: &&String| Some(format!("{label}={}", labels.get(label)?.to_lowercase()));
            let condition =
                conditions.iter().filter_map(describe).reduce(|all, next| format!("{all}, {next}"));
            for (name, values) in metrics {
                let (route, band, condition) = (route.clone(), band.clone(), condition.clone());
                let series =
                    into.entry(Key { route, name: name.into(), band, condition, outside: true }).or_default();
                series.unit = notations.get(name).map_or(Some(String::new()), Notation::unit);
                series.missing[role] += values.iter().filter(|value| value.is_none()).count();
                let observe = |value| Observation { origin: origin.clone(), value, error: None };
                series.runs[role].extend(values.into_iter().flatten().map(observe));
            }
        }
    }
    // A cell that is empty in every run of both sides is a figure that nobody meant to give.
    into.retain(|_, series| series.runs.iter().any(|runs| !runs.is_empty()));
    Ok(())
}
