//! Lays out a chart: maps lines, dots and a shaded band from data values to SVG coordinates, for `page.html`
//! to draw.

use crate::render::printable;
use serde::Serialize;

/// The plot's right edge. The SVG's `viewBox` in `page.html` is 640 wide, so this leaves a margin of 20.
const PLOT_RIGHT: f64 = 620.0;
/// The plot's top edge, which leaves room for the highest label.
const PLOT_TOP: f64 = 10.0;
/// The approximate width of one character of an axis label, which `page.html` sets in 11-unit text.
const CHARACTER_WIDTH: f64 = 6.0;

#[derive(Clone, Copy, Serialize)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

/// A labelled position on an axis. `at` is a data value in an `Axis`, and an SVG coordinate in a `Chart`.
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

    /// Labels those of `values` that lie on the axis.
    pub fn with_ticks(
        mut self,
        values: impl IntoIterator<Item = f64>,
        label: impl Fn(f64) -> String,
    ) -> Axis {
        let inside = values.into_iter().filter(|value| (self.min..=self.max).contains(value));
        self.ticks = inside.map(|at| Tick { at, label: printable(&label(at)) }).collect();
        self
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

/// A chart that is ready to draw. Its methods take data values, and store them as SVG coordinates.
#[derive(Serialize)]
pub struct Chart {
    title: String,
    #[serde(skip)]
    x: Axis,
    #[serde(skip)]
    y: Axis,
    top_left: Point,
    bottom_right: Point,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    /// The outline of a shaded area, such as a confidence band.
    band: Vec<Point>,
    lines: Vec<Vec<Point>>,
    dots: Vec<Point>,
    /// Dashed vertical lines.
    markers: Vec<Tick>,
}

impl Chart {
    pub fn new(title: &str, x: Axis, y: Axis, height: f64) -> Chart {
        let longest_label = y.ticks.iter().map(|tick| tick.label.chars().count()).max().unwrap_or(0);
        let left = (CHARACTER_WIDTH * (longest_label + 3) as f64).min(PLOT_RIGHT / 2.0);
        let mut chart = Chart {
            title: printable(title),
            x,
            y,
            top_left: Point { x: left, y: PLOT_TOP },
            bottom_right: Point { x: PLOT_RIGHT, y: PLOT_TOP + height },
            x_ticks: Vec::new(),
            y_ticks: Vec::new(),
            band: Vec::new(),
            lines: Vec::new(),
            dots: Vec::new(),
            markers: Vec::new(),
        };
        chart.x_ticks =
            chart.x.ticks.iter().map(|tick| Tick { at: chart.place_x(tick.at), ..tick.clone() }).collect();
        chart.y_ticks =
            chart.y.ticks.iter().map(|tick| Tick { at: chart.place_y(tick.at), ..tick.clone() }).collect();
        chart
    }

    fn place_x(&self, value: f64) -> f64 {
        (self.top_left.x + self.x.fraction_along(value) * (self.bottom_right.x - self.top_left.x)).round()
    }

    fn place_y(&self, value: f64) -> f64 {
        (self.bottom_right.y - self.y.fraction_along(value) * (self.bottom_right.y - self.top_left.y)).round()
    }

    fn place(&self, points: impl IntoIterator<Item = Point>) -> Vec<Point> {
        points.into_iter().map(|point| Point { x: self.place_x(point.x), y: self.place_y(point.y) }).collect()
    }

    pub fn add_line(&mut self, points: impl IntoIterator<Item = Point>) {
        self.lines.push(self.place(points));
    }

    pub fn add_dots(&mut self, points: impl IntoIterator<Item = Point>) {
        self.dots.extend(self.place(points));
    }

    /// Shades the polygon that has this outline.
    pub fn set_band(&mut self, outline: impl IntoIterator<Item = Point>) {
        self.band = self.place(outline);
    }

    pub fn add_marker(&mut self, x: f64, label: &str) {
        self.markers.push(Tick { at: self.place_x(x), label: printable(label) });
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
}
