//! Lays out a chart: maps lines, dots and a shaded band from data values to places in a plot, for `page.html`
//! to draw.

use super::Tone;
use crate::render::printable;
use serde::Serialize;

/// The first digits of round numbers.
const ROUND_DIGITS: [f64; 3] = [1.0, 2.0, 5.0];

#[derive(Clone, Copy, Serialize)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

/// A labelled position on an axis. `at` is a data value in an `Axis`, and a percentage in a `Chart`.
#[derive(Clone, Serialize)]
struct Tick {
    at: f64,
    label: String,
}

#[derive(Clone)]
pub struct Axis {
    is_logarithmic: bool,
    min: f64,
    max: f64,
    ticks: Vec<Tick>,
}

/// The round number (1, 2 or 5 times a power of ten) that divides `span` into six steps or fewer.
fn round_step(span: f64) -> f64 {
    let min_step = span / 6.0;
    let decade = 10f64.powf(min_step.log10().floor());
    ROUND_DIGITS
        .map(|digit| digit * decade)
        .into_iter()
        .find(|&step| step >= min_step)
        .unwrap_or(10.0 * decade)
}

impl Axis {
    pub fn linear(min: f64, max: f64) -> Axis {
        Axis { is_logarithmic: false, min, max, ticks: Vec::new() }
    }

    /// Makes a logarithmic axis that spans the positive `values`. Returns `None` unless two of them differ.
    pub fn logarithmic(values: impl Iterator<Item = f64>) -> Option<Axis> {
        let positive: Vec<f64> = values.filter(|value| value.is_normal() && *value > 0.0).collect();
        let min = positive.iter().copied().reduce(f64::min)?;
        let max = positive.iter().copied().reduce(f64::max)?;
        (max > min).then(|| Axis { is_logarithmic: true, ..Axis::linear(min, max) })
    }

    pub fn contains(&self, value: f64) -> bool {
        (self.min..=self.max).contains(&value)
    }

    /// Labels those of `values` that lie on the axis.
    pub fn with_ticks(
        mut self,
        values: impl IntoIterator<Item = f64>,
        label: impl Fn(f64) -> String,
    ) -> Axis {
        let inside = values.into_iter().filter(|value| self.contains(*value));
        self.ticks = inside.map(|at| Tick { at, label: printable(&label(at)) }).collect();
        self
    }

    /// Labels 1, 2 and 5 in each decade of a logarithmic axis. A linear axis gets even steps of round numbers, and so
    /// does a logarithmic one that spans under a decade, which could have too few of those to be read.
    pub fn with_round_ticks(self, label: impl Fn(f64) -> String) -> Axis {
        let (min, step) = (self.min, round_step(self.max - self.min));
        if self.is_logarithmic && self.max >= 10.0 * min {
            self.with_ticks(
                (0..20).flat_map(|power| ROUND_DIGITS.map(|digit| digit * 10f64.powi(power))),
                label,
            )
        } else {
            self.with_ticks((0..8).map(|steps| ((min / step).floor() + f64::from(steps)) * step), label)
        }
    }

    /// Labels the whole powers of `base`.
    pub fn with_powers_of(self, base: f64, label: impl Fn(f64) -> String) -> Axis {
        self.with_ticks((0..40).map(|power| base.powi(power)), label)
    }

    /// Returns how far along the axis a value lies, clamped to the range from 0 to 1.
    pub fn fraction_along(&self, value: f64) -> f64 {
        let scaled = |value: f64| if self.is_logarithmic { value.max(f64::MIN_POSITIVE).ln() } else { value };
        ((scaled(value) - scaled(self.min)) / (scaled(self.max) - scaled(self.min))).clamp(0.0, 1.0)
    }
}

/// A line, dots and a shaded area that share a colour. Its points are data values until a chart takes it.
#[derive(Default, Serialize)]
pub struct Series {
    /// The name in the legend. A series with none is left out of the legend.
    pub name: String,
    /// The colour's meaning. A series with none takes the next of the page's colours.
    pub tone: Option<Tone>,
    /// The outline of a shaded area, such as a confidence band.
    pub band: Vec<Point>,
    pub line: Vec<Point>,
    pub dots: Vec<Point>,
}

/// One plot of a chart.
#[derive(Serialize)]
struct Panel {
    /// The text above the plot, which may be empty.
    label: String,
    height_px: u32,
    y_ticks: Vec<Tick>,
    series: Vec<Series>,
}

/// Plots that are stacked on one horizontal axis. Its methods take data values, and store them as percentages
/// of a plot's width and height, so that a page of any width can draw it with text of one size.
#[derive(Serialize)]
pub struct Chart {
    title: String,
    /// The sentence under the horizontal axis.
    caption: String,
    #[serde(skip)]
    x: Axis,
    x_ticks: Vec<Tick>,
    panels: Vec<Panel>,
    /// Dashed vertical lines, from left to right. Each label has a row of its own above the plots.
    markers: Vec<Tick>,
}

fn percentage(fraction: f64) -> f64 {
    (1e4 * fraction).round() / 100.0
}

impl Chart {
    pub fn new(title: &str, x: Axis, caption: &str) -> Chart {
        let place = |tick: &Tick| Tick { at: percentage(x.fraction_along(tick.at)), ..tick.clone() };
        let x_ticks = x.ticks.iter().map(place).collect();
        let (title, caption) = (printable(title), printable(caption));
        Chart { title, caption, x, x_ticks, panels: Vec::new(), markers: Vec::new() }
    }

    pub fn add_panel(&mut self, label: &str, height_px: u32, y: &Axis, mut all: Vec<Series>) {
        let from_top = |value| percentage(1.0 - y.fraction_along(value));
        for Series { name, band, line, dots, .. } in &mut all {
            *name = printable(name);
            for point in [band, line, dots].into_iter().flatten() {
                *point = Point { x: percentage(self.x.fraction_along(point.x)), y: from_top(point.y) };
            }
        }
        let y_ticks = y.ticks.iter().map(|tick| Tick { at: from_top(tick.at), ..tick.clone() }).collect();
        self.panels.push(Panel { label: printable(label), height_px, y_ticks, series: all });
    }

    pub fn add_marker(&mut self, x: f64, label: &str) {
        self.markers.push(Tick { at: percentage(self.x.fraction_along(x)), label: printable(label) });
        self.markers.sort_by(|a, b| a.at.total_cmp(&b.at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logarithmic_axis_spaces_ratios_evenly_and_holds_what_lies_beyond_it() {
        let axis = Axis::logarithmic([1.0, 0.0, 16.0, f64::NAN].into_iter()).unwrap();
        assert_eq!(
            [0.0, 1.0, 4.0, 99.0].map(|value| (100.0 * axis.fraction_along(value)).round()),
            [0.0, 0.0, 50.0, 100.0]
        );
        assert!(Axis::logarithmic([2.0, 2.0].into_iter()).is_none());
    }

    #[test]
    fn an_axis_of_any_span_has_two_labels_or_more() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let min = 10f64.powf(9.0 * random.f64());
            let max = min * 10f64.powf(0.01 + 3.0 * random.f64().powi(2));
            for axis in [Axis::linear(min, max), Axis::logarithmic([min, max].into_iter()).unwrap()] {
                let labels = axis.with_round_ticks(|value| value.to_string()).ticks.len();
                assert!(labels >= 2, "{labels} from {min} to {max}");
            }
        }
    }
}
