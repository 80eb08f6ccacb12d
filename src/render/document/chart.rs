//! Places lines, dots and bands between two axes. `page.html` draws the result as SVG.

use crate::render::printable;
use serde::Serialize;

/// The edges of the plot, in the units of a picture that is 640 wide.
const RIGHT: f64 = 620.0;
const TOP: f64 = 10.0;
/// The room that one character of a label on the vertical axis takes.
const CHARACTER_WIDTH: f64 = 6.0;

#[derive(Clone, Copy, Serialize)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

/// A labelled place on an axis.
#[derive(Clone, Serialize)]
struct Tick {
    at: f64,
    label: String,
}

#[derive(Clone)]
pub struct Axis {
    is_logarithmic: bool,
    least: f64,
    most: f64,
    ticks: Vec<Tick>,
}

impl Axis {
    pub fn linear(least: f64, most: f64) -> Axis {
        Axis { is_logarithmic: false, least, most, ticks: Vec::new() }
    }

    /// One that spans these values. None unless two different ones are above zero.
    pub fn logarithmic(values: impl Iterator<Item = f64>) -> Option<Axis> {
        let positive: Vec<f64> = values.filter(|value| value.is_normal() && *value > 0.0).collect();
        let least = positive.iter().copied().reduce(f64::min)?;
        let most = positive.iter().copied().reduce(f64::max)?;
        (most > least).then(|| Axis { is_logarithmic: true, ..Axis::linear(least, most) })
    }

    /// Labels those of `values` that lie on the axis.
    pub fn with_ticks(
        mut self,
        values: impl IntoIterator<Item = f64>,
        label: impl Fn(f64) -> String,
    ) -> Axis {
        let inside = values.into_iter().filter(|value| (self.least..=self.most).contains(value));
        self.ticks = inside.map(|at| Tick { at, label: printable(&label(at)) }).collect();
        self
    }

    /// Labels the whole powers of `base`.
    pub fn with_powers_of(self, base: f64, label: impl Fn(f64) -> String) -> Axis {
        self.with_ticks((0..40).map(|power| base.powi(power)), label)
    }

    /// How far along the axis a value lies, from 0 to 1. One beyond an end is put at that end.
    pub fn share(&self, value: f64) -> f64 {
        let scaled = |value: f64| if self.is_logarithmic { value.max(f64::MIN_POSITIVE).ln() } else { value };
        ((scaled(value) - scaled(self.least)) / (scaled(self.most) - scaled(self.least))).clamp(0.0, 1.0)
    }
}

/// Its methods take values, and its fields hold places in the picture.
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
    band: Vec<Point>,
    lines: Vec<Vec<Point>>,
    dots: Vec<Point>,
    /// Dashed vertical lines.
    markers: Vec<Tick>,
}

impl Chart {
    pub fn new(title: &str, x: Axis, y: Axis, height: f64) -> Chart {
        let longest_label = y.ticks.iter().map(|tick| tick.label.chars().count()).max().unwrap_or(0);
        let left = (CHARACTER_WIDTH * (longest_label + 3) as f64).min(RIGHT / 2.0);
        let mut chart = Chart {
            title: printable(title),
            x,
            y,
            top_left: Point { x: left, y: TOP },
            bottom_right: Point { x: RIGHT, y: TOP + height },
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
        (self.top_left.x + self.x.share(value) * (self.bottom_right.x - self.top_left.x)).round()
    }

    fn place_y(&self, value: f64) -> f64 {
        (self.bottom_right.y - self.y.share(value) * (self.bottom_right.y - self.top_left.y)).round()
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

    /// Shades the area that these points go around.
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
            [0.0, 1.0, 4.0, 99.0].map(|value| (100.0 * axis.share(value)).round()),
            [0.0, 0.0, 50.0, 100.0]
        );
        assert!(Axis::logarithmic([2.0, 2.0].into_iter()).is_none());
    }
}
