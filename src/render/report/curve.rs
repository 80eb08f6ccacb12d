//! Draws the chart of a request's CPU cost against the cache that one thread has. A marker shows the cache
//! per thread of each generation (model of server).

use super::cache::with_private_data;
use crate::analysis::Sensitivity;
use crate::model::Estimate;
use crate::model::units::{bytes, figure};
use crate::render::document::{Axis, Chart, Point};
use std::collections::BTreeMap;

const TITLE: &str = "CPU per request against one thread's L2 and L3, with its 95% interval";
/// The plot's height, in the units of an SVG that is 640 wide.
const HEIGHT: f64 = 260.0;

/// The axes that all of a report's curves share, so that the curves can be compared by eye.
pub struct Axes {
    cache: Axis,
    cost: Axis,
}

/// The round number (1, 2 or 5 times a power of ten) that divides `span` into six steps or fewer.
fn round_step(span: f64) -> f64 {
    let min_step = span / 6.0;
    let decade = 10f64.powf(min_step.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|digit| digit * decade)
        .into_iter()
        .find(|&step| step >= min_step)
        .unwrap_or(10.0 * decade)
}

impl Axes {
    /// Returns `None` if there is no curve to draw.
    pub fn shared_by(experiments: &[&Sensitivity]) -> Option<Axes> {
        let points = || experiments.iter().flat_map(|sensitivity| &sensitivity.curve);
        let generations = experiments
            .iter()
            .flat_map(|sensitivity| with_private_data(&sensitivity.generations))
            .map(|cost| cost.cache_bytes);
        let sizes = points().map(|point| point.cache_bytes).chain(generations).map(|size| size as f64);
        // The axis runs on a little, so that a marker at the largest size is not at its edge.
        let cache = Axis::logarithmic(sizes.flat_map(|size| [size, 1.2 * size]))?.with_powers_of(4.0, bytes);

        let bottom = points().map(|point| point.cost_ratio.low).fold(1.0, f64::min);
        // A very wide confidence band runs off the top, so that it does not flatten the curve.
        let highest_shown = points().map(|point| point.cost_ratio.high.min(1.5 * point.cost_ratio.value));
        let top = 1.05 * highest_shown.fold(1.2, f64::max);
        let step = round_step(top - bottom);
        let cost = Axis::linear(bottom - 0.04 * (top - bottom), top)
            .with_ticks((-8..8).map(|steps| 1.0 + f64::from(steps) * step), |ratio| {
                format!("{}×", figure(ratio))
            });
        Some(Axes { cache, cost })
    }

    /// Returns `None` where no curve was measured.
    pub fn chart(&self, sensitivity: &Sensitivity) -> Option<Chart> {
        let curve = Some(&sensitivity.curve).filter(|curve| !curve.is_empty())?;
        let series = |pick: fn(Estimate) -> f64| {
            curve.iter().map(move |point| Point { x: point.cache_bytes as f64, y: pick(point.cost_ratio) })
        };
        let mut chart = Chart::new(TITLE, self.cache.clone(), self.cost.clone(), HEIGHT);
        chart.set_band(series(|ratio| ratio.high).chain(series(|ratio| ratio.low).rev()));
        chart.add_line(series(|ratio| ratio.value));
        let mut titles_by_size = BTreeMap::<u64, Vec<&str>>::new();
        for cost in with_private_data(&sensitivity.generations) {
            titles_by_size.entry(cost.cache_bytes).or_default().push(&cost.title);
        }
        titles_by_size.iter().for_each(|(&size, titles)| chart.add_marker(size as f64, &titles.join(", ")));
        Some(chart)
    }
}
