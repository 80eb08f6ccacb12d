//! Draws a comparison's ratios as a forest plot: a row for each, with its interval as a line. Under a policy
//! the rows are its rules, and the ratios that a rule forbids are shaded.

use super::{describe_result, describe_rule, format_change, metric_title, tone, with_interval};
use crate::analysis::compare::{Candidate, Metric, OptionalInterval};
use crate::model::units::figure;
use crate::render::document::{Axis, Chart, Point, Series, Tone};
use std::cmp::Reverse;

/// The ratios that may label the axis, in order of preference. One too near an earlier label is left out.
const TICKS: [f64; 13] = [1.0, 2.0, 0.5, 4.0, 0.25, 10.0, 0.1, 1.5, 0.75, 1.25, 1.1, 0.9, 100.0];
/// The share of the axis that a tick's label takes on a narrow screen.
const LABEL_SHARE: f64 = 0.17;
/// The axis extends by this factor beyond the outermost ratios, so that no point lies on its edge. The value
/// is a judgement, just large enough that the axis always spans the ticks at 0.9 and 1.1.
const AXIS_MARGIN: f64 = 1.12;
const ROW_HEIGHT_PX: u32 = 16;
/// The most rows. The tables under the chart have the rest.
const MAX_ROWS: usize = 12;

struct Row {
    label: String,
    ratio: OptionalInterval,
    min: Option<f64>,
    max: Option<f64>,
    tone: Option<Tone>,
}

impl Row {
    fn interval_ends(&self) -> [f64; 2] {
        [self.ratio.low, self.ratio.high].map(|end| end.unwrap_or(self.ratio.value))
    }

    fn series(&self) -> Vec<Series> {
        let on_line = |x| Point { x, y: 0.0 };
        let forbidden = |from: f64, to: f64| Series {
            tone: Some(Tone::Bad),
            band: [(from, -1.0), (to, -1.0), (to, 1.0), (from, 1.0)].map(|(x, y)| Point { x, y }).into(),
            ..Series::default()
        };
        let estimate = Series {
            tone: self.tone,
            line: self.interval_ends().map(on_line).into(),
            dots: vec![on_line(self.ratio.value)],
            ..Series::default()
        };
        let limits = [self.min.map(|min| forbidden(0.0, min)), self.max.map(|max| forbidden(max, f64::MAX))];
        [estimate].into_iter().chain(limits.into_iter().flatten()).collect()
    }
}

/// The rules that limit a ratio, worst verdict first, or without a policy each metric over all routes.
fn rows(candidate: &Candidate, metrics: &[&Metric]) -> Vec<Row> {
    let mut rules = Vec::from_iter(&candidate.rules);
    rules.sort_by_key(|ruling| Reverse(ruling.verdict));
    let of_rules = rules.into_iter().filter_map(|ruling| {
        let label = format!("{}. Found: {}", describe_rule(ruling), describe_result(ruling));
        Some(Row {
            label,
            ratio: ruling.ratio?,
            min: ruling.min,
            max: ruling.max,
            tone: Some(tone(ruling.verdict)),
        })
    });
    let is_shown = |metric: &&&Metric| {
        let (key, is_ever_above_zero) =
            (&metric.key, metric.baseline_value > 0.0 || metric.candidate_value > 0.0);
        candidate.rules.is_empty()
            && key.route.is_none()
            && (key.band.is_none() || key.outside)
            && is_ever_above_zero
    };
    let of_metrics = metrics.iter().filter(is_shown).map(|metric| {
        let label = format!("{}: {}", metric_title(&metric.key), with_interval(metric.ratio, format_change));
        Row { label, ratio: metric.ratio, min: None, max: None, tone: None }
    });
    of_rules.chain(of_metrics).take(MAX_ROWS).collect()
}

/// Makes a logarithmic axis for the rows' ratios and limits. It does not stretch to hold a rise from zero, or
/// an interval's end that is more than a factor of two from its estimate.
fn ratio_axis(rows: &[Row]) -> Option<Axis> {
    let shown = rows.iter().filter(|row| row.ratio.value != Metric::FROM_ZERO).flat_map(|row| {
        let ends = row.interval_ends().map(|end| end.max(row.ratio.value / 2.0).min(2.0 * row.ratio.value));
        ends.into_iter().chain(row.min).chain(row.max)
    });
    let axis =
        Axis::logarithmic(shown.chain([1.0]).flat_map(|ratio| [ratio / AXIS_MARGIN, AXIS_MARGIN * ratio]))?;
    let mut ticks: Vec<f64> = Vec::new();
    for tick in TICKS.into_iter().filter(|&tick| axis.contains(tick)) {
        let is_apart =
            |other: &f64| (axis.fraction_along(tick) - axis.fraction_along(*other)).abs() > LABEL_SHARE;
        if ticks.iter().all(is_apart) {
            ticks.push(tick);
        }
    }
    Some(axis.with_ticks(ticks, |tick| format!("{}×", figure(tick))))
}

pub fn chart(title: &str, candidate: &Candidate, metrics: &[&Metric]) -> Option<Chart> {
    let rows = Some(rows(candidate, metrics)).filter(|rows| !rows.is_empty())?;
    let shading =
        if candidate.rules.is_empty() { "" } else { " To pass, all of it must stay out of the shading." };
    let mut chart = Chart::new(title, ratio_axis(&rows)?, &format!("A line is a 95% interval.{shading}"));
    chart.add_marker(1.0, "");
    for row in &rows {
        chart.add_panel(&row.label, ROW_HEIGHT_PX, &Axis::linear(-1.0, 1.0), row.series());
    }
    Some(chart)
}
