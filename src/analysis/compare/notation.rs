//! Decides whether a spreadsheet gives a metric as amounts or as percentages against a baseline, and turns
//! its figures into numbers that can be divided by each other.

use super::pair::Pair;
use crate::cost::metrics::{THROUGHPUT, can_be_zero};
use crate::model::{Amount, Gauge, OutsideFigure};
use anyhow::{Context, Result, bail, ensure};

/// How one metric's figures are written.
pub enum Notation<'f> {
    /// Amounts, all of which are converted into `unit`, as written at `place`.
    Amounts { unit: &'f str, place: &'f str },
    /// Changes, such as the one at `place`, so that +62% is 1.62. Where the reference is written as 100% and
    /// not as 0%, a percentage without a sign is an index, so that 162% is 1.62 too.
    Changes { has_index: bool, place: &'f str },
}

impl<'f> Notation<'f> {
    pub fn of(metric: &str, figures: &Pair<Vec<&'f OutsideFigure>>) -> Result<Notation<'f>> {
        let written = figures.map(|side| {
            side.iter()
                .filter_map(|&figure| Some((figure.amount.as_ref()?, &figure.place)))
                .collect::<Vec<_>>()
        });
        let all = || written.iter().flatten().copied();
        let is_plain =
            |amount: &Amount, percent| amount.unit == "%" && !amount.signed && amount.value == percent;
        let has_index = all().any(|(amount, _)| is_plain(amount, 100.0));
        let zero_side = written.iter().find(|side| side.iter().all(|(amount, _)| is_plain(amount, 0.0)));
        let zero_place = zero_side.and_then(|side| side.first()).map(|&(_, place)| place);
        let signed = all().find(|(amount, _)| amount.unit == "%" && amount.signed);
        let first_nonzero = all().find(|(amount, _)| amount.value != 0.0);
        let counts_failures = OutsideFigure::counts_failures(metric);

        match (signed, zero_place) {
            (Some(_), Some(place)) if counts_failures => bail!(
                "{place}: 0% under `{metric}` could be none or no change; write `baseline` there for changes, \
                 or drop the other rows' signs for shares"
            ),
            (Some((_, place)), _) => {
                return Ok(Notation::Changes { has_index: has_index && zero_place.is_none(), place });
            }
            // A spreadsheet drops the sign of +62%, and leaves the baseline at 0%.
            (None, Some(place)) if !has_index && (metric == THROUGHPUT || !can_be_zero(metric)) => {
                return Ok(Notation::Changes { has_index, place });
            }
            (None, Some(place)) => ensure!(
                counts_failures || has_index || first_nonzero.is_none(),
                "{place}: 0% under `{metric}` could be none or no change; write `baseline` there for changes, \
                 or write shares as plain numbers"
            ),
            (None, None) => {}
        }
        // A bare zero is zero in any unit, so it does not decide the unit.
        let first = all().find(|(amount, _)| amount.value != 0.0 || !amount.unit.is_empty());
        let (unit, place) = first.map_or(("", ""), |(amount, place)| (&amount.unit, place));
        let is_utilisation = unit == "%" && metric == Gauge::Utilisation.name();
        Ok(Notation::Amounts { unit: if is_utilisation { Amount::SHARE } else { unit }, place })
    }

    /// The unit of the values, or `None` if they are only relative.
    pub fn unit(&self) -> Option<String> {
        match *self {
            Notation::Amounts { unit, .. } => Some(unit.into()),
            Notation::Changes { .. } => None,
        }
    }

    /// The figure as a number, or `None` for a run that has no value.
    pub fn value(&self, figure: &OutsideFigure) -> Result<Option<f64>> {
        let OutsideFigure { place: here, metric, amount: Some(amount), .. } = figure else { return Ok(None) };
        let value = match *self {
            Notation::Changes { has_index, .. } if amount.unit == "%" => {
                amount.value / 100.0 + if has_index && !amount.signed { 0.0 } else { 1.0 }
            }
            Notation::Changes { place, .. } => {
                ensure!(
                    amount.unit.is_empty() && [0.0, 1.0].contains(&amount.value),
                    "{here}: `{metric}` is an amount here and a change at {place}; give all as one or the other"
                );
                1.0
            }
            Notation::Amounts { .. } if amount.value == 0.0 => 0.0,
            Notation::Amounts { unit, place } => amount.in_unit(unit).with_context(|| {
                format!(
                    "{here}: `{metric}` is in `{}` here and in `{unit}` at {place}; use one unit",
                    amount.unit
                )
            })?,
        };
        ensure!(
            value >= 0.0,
            "{here}: `{metric}` is below zero, so it has no ratio; write a change with its % sign"
        );
        ensure!(value < 1e100, "{here}: `{metric}` is too large to be a measurement; correct it");
        Ok(Some(value))
    }
}
