//! Writes Prometheus's text format.

use crate::model::Histogram;
use crate::render::printable;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::RangeInclusive;

#[derive(Default)]
pub struct TimeHistogram {
    /// The number of requests for each value of floor(log2(nanoseconds)).
    counts: BTreeMap<u32, u64>,
    sum_ns: f64,
}

impl TimeHistogram {
    pub fn add(&mut self, added: &Histogram) {
        for (ns, count) in added.buckets() {
            *self.counts.entry((ns as u64).max(1).ilog2()).or_default() += count;
        }
        self.sum_ns += added.sum() as f64;
    }

    fn count_below(&self, power: u32) -> f64 {
        self.counts.range(..power).map(|(_, &count)| count).sum::<u64>() as f64
    }
}

/// A response being written: the text so far, and the name of the metric family whose samples come next.
#[derive(Default)]
pub struct Exposition {
    pub text: String,
    family: String,
}

impl Exposition {
    /// Begins a counter if the name ends in `_total`, and otherwise a gauge.
    pub fn family(&mut self, name: &str, help: &str) -> &mut Exposition {
        self.family_of_type(name, help, if name.ends_with("_total") { "counter" } else { "gauge" })
    }

    pub fn family_of_type(&mut self, name: &str, help: &str, kind: &str) -> &mut Exposition {
        self.family = format!("cachelens_{name}");
        let _ = writeln!(self.text, "# HELP {0} {help}\n# TYPE {0} {kind}", self.family);
        self
    }

    pub fn sample(&mut self, labels: &[(&str, &str)], value: f64) {
        self.sample_of_part("", labels, value);
    }

    /// `suffix` names a part of a histogram, such as `_sum`.
    fn sample_of_part(&mut self, suffix: &str, labels: &[(&str, &str)], value: f64) {
        let pair = |(name, value): &(&str, &str)| {
            format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\""))
        };
        let pairs: Vec<String> = labels.iter().map(pair).collect();
        let labels = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(self.text, "{}{suffix}{labels} {value}", self.family);
    }

    pub fn histogram(&mut self, route: &str, times: &TimeHistogram, powers: RangeInclusive<u32>) {
        for power in powers {
            let bound = ((1u64 << power) as f64 / 1e9).to_string();
            self.sample_of_part("_bucket", &[("route", route), ("le", &bound)], times.count_below(power));
        }
        let count = times.count_below(u64::BITS);
        self.sample_of_part("_bucket", &[("route", route), ("le", "+Inf")], count);
        self.sample_of_part("_sum", &[("route", route)], times.sum_ns / 1e9);
        self.sample_of_part("_count", &[("route", route)], count);
    }
}
