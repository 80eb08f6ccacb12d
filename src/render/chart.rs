//! The geometry of a sensitivity curve. `templates/report.html` draws it.

use crate::analysis::Sensitivity;
use crate::model::units::{bytes, figure};
use crate::profiles::Sharing;
use serde::Serialize;
use std::collections::BTreeMap;

const LEFT: f64 = 50.0;
const RIGHT: f64 = 625.0;
const TOP: f64 = 15.0;
const BOTTOM: f64 = 275.0;

#[derive(Serialize)]
pub struct Mark {
    at: f64,
    label: String,
}

#[derive(Serialize)]
pub struct Chart {
    /// Left, right, top and bottom.
    frame: [f64; 4],
    line: String,
    band: String,
    sizes: Vec<Mark>,
    ratios: Vec<Mark>,
    generations: Vec<Mark>,
}

/// The axes, which all of a report's charts share so that they can be compared by eye.
pub struct Axes {
    log_bytes: (f64, f64),
    /// It is below 1 where some amount of cache is more than the host gave.
    bottom_ratio: f64,
    top_ratio: f64,
}

fn marked_caches(sensitivity: &Sensitivity) -> BTreeMap<u64, Vec<&str>> {
    let mut caches: BTreeMap<u64, Vec<&str>> = BTreeMap::new();
    for cost in sensitivity.generations.iter().filter(|cost| cost.sharing == Sharing::Private) {
        caches.entry(cost.cache_bytes).or_default().push(&cost.title);
    }
    caches
}

impl Axes {
    pub fn new(all: &[&Sensitivity]) -> Axes {
        let points = || all.iter().flat_map(|sensitivity| &sensitivity.curve);
        let caches = all.iter().flat_map(|sensitivity| marked_caches(sensitivity).into_keys());
        let logs: Vec<f64> =
            points().map(|point| point.cache_bytes).chain(caches).map(|n| (n.max(1) as f64).log2()).collect();
        // A very wide band runs off the top, so that it does not flatten the curve.
        let highest_shown = points().map(|point| point.cost_ratio.high.min(1.5 * point.cost_ratio.value));
        Axes {
            log_bytes: (
                logs.iter().fold(20.0, |a: f64, &b| a.min(b)),
                logs.iter().fold(20.0, |a: f64, &b| a.max(b)) + 0.3,
            ),
            bottom_ratio: points().fold(1.0, |bottom: f64, point| bottom.min(point.cost_ratio.low)),
            top_ratio: highest_shown.fold(1.2, f64::max) * 1.05,
        }
    }

    fn x(&self, bytes: f64) -> f64 {
        (LEFT
            + (RIGHT - LEFT) * (bytes.max(1.0).log2() - self.log_bytes.0)
                / (self.log_bytes.1 - self.log_bytes.0))
            .round()
    }

    fn y(&self, ratio: f64) -> f64 {
        let floor = self.bottom_ratio - (self.top_ratio - self.bottom_ratio) * 0.04;
        (BOTTOM - (BOTTOM - TOP) * (ratio.min(self.top_ratio) - floor) / (self.top_ratio - floor)).round()
    }

    /// None where no curve was measured.
    pub fn chart(&self, sensitivity: &Sensitivity) -> Option<Chart> {
        let curve = Some(&sensitivity.curve).filter(|curve| !curve.is_empty())?;
        let at = |bytes: u64, ratio| format!("{},{} ", self.x(bytes as f64), self.y(ratio));
        let upper = curve.iter().map(|point| at(point.cache_bytes, point.cost_ratio.high));
        let lower = curve.iter().rev().map(|point| at(point.cache_bytes, point.cost_ratio.low));
        let powers =
            (self.log_bytes.0.ceil() as i32..=self.log_bytes.1 as i32).filter(|power| power % 2 == 0);
        let rough = (self.top_ratio - self.bottom_ratio) / 6.0;
        let decade = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|m| m * decade)
            .into_iter()
            .find(|&step| step >= rough)
            .unwrap_or(10.0 * decade);
        let ratios = (-8..8)
            .map(|n| 1.0 + f64::from(n) * step)
            .filter(|ratio| (self.bottom_ratio..=self.top_ratio).contains(ratio));
        let generation = |(size, titles): (u64, Vec<&str>)| Mark {
            at: self.x(size as f64),
            label: super::printable(&titles.join(", ")),
        };
        Some(Chart {
            frame: [LEFT, RIGHT, TOP, BOTTOM],
            line: curve.iter().map(|point| at(point.cache_bytes, point.cost_ratio.value)).collect(),
            band: upper.chain(lower).collect(),
            sizes: powers
                .map(|power| 2f64.powi(power))
                .map(|size| Mark { at: self.x(size), label: bytes(size) })
                .collect(),
            ratios: ratios
                .map(|ratio| Mark { at: self.y(ratio), label: format!("{}×", figure(ratio)) })
                .collect(),
            generations: marked_caches(sensitivity).into_iter().map(generation).collect(),
        })
    }
}
