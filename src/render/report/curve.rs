//! Draws the chart of a request's CPU cost against the cache that one thread has. A marker shows the cache
//! per thread of each generation (model of server).

use super::hosts::newest;
use crate::analysis::{GenerationCost, Group, Sensitivity};
use crate::model::Estimate;
use crate::model::units::{bytes, figure};
use crate::profiles::Sharing;
use crate::render::document::{Axis, Chart, Point, Series};
use std::collections::{BTreeMap, BTreeSet};

const TITLE: &str = "CPU time of a request, against cache";
const CAPTION: &str = "The horizontal axis is one thread's L2 and L3. 1× is the cost on the host that was \
    recorded, and a band is a 95% interval. Each generation is marked at what a thread gets if it shares no data.";
const HEIGHT_PX: u32 = 300;

fn cost_axis(ratios: impl Iterator<Item = Estimate> + Clone) -> Axis {
    let bottom = ratios.clone().map(|ratio| ratio.low).fold(1.0, f64::min);
    // A very wide confidence band runs off the top, so that it does not flatten the curve.
    let top = 1.05 * ratios.map(|ratio| ratio.high.min(1.5 * ratio.value)).fold(1.2, f64::max);
    Axis::linear(bottom - 0.04 * (top - bottom), top).with_round_ticks(|ratio| format!("{}×", figure(ratio)))
}

fn series(name: &str, sensitivity: &Sensitivity) -> Series {
    let along = |pick: fn(Estimate) -> f64| {
        let points = sensitivity.curve.iter();
        points.map(move |point| Point { x: point.cache_bytes as f64, y: pick(point.cost_ratio) })
    };
    Series {
        name: name.into(),
        band: along(|ratio| ratio.high).chain(along(|ratio| ratio.low).rev()).collect(),
        line: along(|ratio| ratio.value).collect(),
        ..Series::default()
    }
}

/// Draws every group's curve on one chart. Returns `None` where no curve was measured.
pub fn chart(groups: &[Group], max_generations: usize) -> Option<Chart> {
    let curves: Vec<_> = groups
        .iter()
        .filter_map(|group| Some((super::name(group, groups), group.sensitivity.as_ref()?)))
        .filter(|(_, sensitivity)| !sensitivity.curve.is_empty())
        .collect();
    let points = curves.iter().flat_map(|(_, sensitivity)| &sensitivity.curve);
    let mut titles_by_size = BTreeMap::<u64, BTreeSet<&str>>::new();
    for (_, Sensitivity { generations, .. }) in &curves {
        let shown = newest(generations, max_generations);
        let is_shown = |cost: &&GenerationCost| shown.iter().any(|host| host.name == cost.name);
        for cost in generations.iter().filter(|cost| cost.sharing == Sharing::Private).filter(is_shown) {
            titles_by_size.entry(cost.cache_bytes).or_default().insert(&cost.title);
        }
    }
    let sizes = points.clone().map(|point| point.cache_bytes).chain(titles_by_size.keys().copied());
    // The axis runs on past the last marker, to leave room for its label.
    let room = titles_by_size.keys().last().map(|size| size.saturating_mul(8));
    let cache = Axis::logarithmic(sizes.chain(room).map(|size| size as f64))?.with_powers_of(4.0, bytes);

    let mut chart = Chart::new(TITLE, cache, CAPTION);
    let all = curves.iter().map(|(name, sensitivity)| series(name, sensitivity)).collect();
    chart.add_panel("", HEIGHT_PX, &cost_axis(points.map(|point| point.cost_ratio)), all);
    for (size, titles) in titles_by_size {
        let label = format!("{}: {}", Vec::from_iter(titles).join(", "), bytes(size as f64));
        chart.add_marker(size as f64, &label);
    }
    Some(chart)
}
