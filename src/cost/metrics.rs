//! Lists the metrics, by the names that policies (the limits that `compare` enforces) and the JSON use.
//!
//! A request's metrics are its CPU time, its count of each event, and the `RATIOS` of those counts. One more
//! entry in `RATIOS` gives a new metric to reports, `top`, policies, Prometheus and the fleet.

use super::Failures;
use crate::model::units::{self, ratio};
use crate::model::{Amount, Event, Gauge, StallFormula};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Serialize;
use std::borrow::Cow;
use std::collections::BTreeMap;

/// A figure that follows from the counts of some events.
pub struct Metric {
    pub name: &'static str,
    /// The heading of the metric's column in a table.
    pub heading: &'static str,
    /// The metric's description in the JSON Schema.
    pub meaning: &'static str,
    pub unit: Unit,
    value: fn(&EventCounts) -> Option<f64>,
}

pub const L3_MPKI: Metric = Metric {
    name: "l3_mpki",
    heading: "L3 MPKI",
    meaning: "L3 misses for each thousand instructions.",
    unit: Unit::Ratio,
    value: |counts| Some(1000.0 * counts.quotient(Event::L3_MISSES, Event::INSTRUCTIONS)?),
};

pub const MEMORY_STALLS: Metric = Metric {
    name: "memory_stalls",
    heading: "stalled on memory",
    meaning: "The share of cycles stalled on memory.",
    unit: Unit::Share,
    value: |counts| counts.stall_formula?.share(counts.count),
};

pub const RATIOS: &[Metric] = &[
    Metric {
        name: "ipc",
        heading: "IPC",
        meaning: "Instructions for each cycle.",
        unit: Unit::Ratio,
        value: |counts| counts.quotient(Event::INSTRUCTIONS, Event::CYCLES),
    },
    L3_MPKI,
    MEMORY_STALLS,
];

pub const CPU_TIME: &str = "cpu_ns";
/// A request's CPU time and its misses on a host generation, as projected from a miss curve.
pub const PROJECTED_CPU_TIME: &str = "projected_cpu_ns";
pub const PROJECTED_MISSES: &str = "projected_misses";
pub const WORKING_SET: &str = "working_set_bytes";
pub const THROUGHPUT: &str = "throughput";
/// The start of each latency metric's name. A percentile's name follows, as in `latency_p99`.
pub const LATENCY_PREFIX: &str = "latency_";

/// Whether zero is a possible result. A time, a clock, a power or a hardware count of zero means that the
/// measurement failed.
pub fn can_be_zero(metric: &str) -> bool {
    let is_from_hardware = [Event::CYCLES, Event::INSTRUCTIONS, Event::L3_MISSES, Event::L3_FILLS]
        .into_iter()
        .chain(Gauge::ALL.map(Gauge::name))
        .chain(RATIOS.iter().map(|ratio| ratio.name))
        .any(|name| units::key(name) == units::key(metric));
    !is_from_hardware && !metric.contains("latency") && Unit::of(metric) != Unit::Nanoseconds
}

/// The unit in which recordings give a metric, as a policy would spell it. It is empty for a plain count.
pub fn recorded_unit(metric: &str) -> &'static str {
    match Unit::of(metric) {
        Unit::Nanoseconds => "ns",
        Unit::Bytes => "bytes",
        Unit::BytesPerSecond => "b/s",
        Unit::Share => Amount::SHARE,
        _ if metric == THROUGHPUT => "/s",
        _ if metric == Gauge::Watts.name() => "w",
        _ if metric == Gauge::Megahertz.name() => "mhz",
        Unit::Ratio | Unit::Count => "",
    }
}

/// A metric that divides throughput by a gauge: a reading of the whole host, such as its power.
pub struct Efficiency {
    pub name: &'static str,
    pub gauge: Gauge,
    /// The factor that is applied to the gauge before dividing. It turns utilisation into per cent.
    pub scale: f64,
}

pub const EFFICIENCIES: [Efficiency; 2] = [
    Efficiency { name: "requests_per_cpu", gauge: Gauge::Utilisation, scale: 100.0 },
    Efficiency { name: "requests_per_watt", gauge: Gauge::Watts, scale: 1.0 },
];

impl Gauge {
    pub const ALL: [Gauge; 3] = [Gauge::Utilisation, Gauge::Watts, Gauge::Megahertz];

    /// The gauge's name as a metric. The fleet's ClickHouse tables store it, so it must not change.
    pub fn name(self) -> &'static str {
        match self {
            Gauge::Utilisation => "utilisation",
            Gauge::Watts => "watts",
            Gauge::Megahertz => "mhz",
        }
    }
}

/// A percentile of the requests' latency.
pub struct Percentile {
    pub name: &'static str,
    /// The share of the requests that take longer.
    pub beyond: f64,
}

pub const P99: Percentile = Percentile { name: "p99", beyond: 0.01 };
pub const PERCENTILES: [Percentile; 5] = [
    Percentile { name: "p50", beyond: 0.5 },
    Percentile { name: "p90", beyond: 0.1 },
    P99,
    Percentile { name: "p99.9", beyond: 1e-3 },
    Percentile { name: "p99.99", beyond: 1e-4 },
];

impl Percentile {
    /// Whether this many requests are enough to report the percentile. At least ten must lie beyond it, so
    /// that one or two stray requests do not set its value.
    pub fn is_known_from(&self, requests: f64) -> bool {
        requests * self.beyond >= 10.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Nanoseconds,
    Bytes,
    BytesPerSecond,
    /// A share, from 0 to 1.
    Share,
    Ratio,
    Count,
}

impl Unit {
    /// The unit of the metric with this name. A metric that is not in `RATIOS`, such as an experiment's
    /// result, shows its unit in its name.
    pub fn of(metric: &str) -> Unit {
        match RATIOS.iter().find(|known| known.name == metric) {
            Some(known) => known.unit,
            None if metric.ends_with("_ns") || metric.starts_with(LATENCY_PREFIX) => Unit::Nanoseconds,
            None if metric.ends_with("_bytes") => Unit::Bytes,
            None if metric.ends_with("_bandwidth") => Unit::BytesPerSecond,
            None if metric == Gauge::Utilisation.name() || Failures::NAMES.contains(&metric) => Unit::Share,
            None => Unit::Count,
        }
    }

    pub fn format(self, value: f64) -> String {
        match self {
            Unit::Nanoseconds => units::nanoseconds(value),
            Unit::Bytes => units::bytes(value),
            Unit::BytesPerSecond => format!("{} GB/s", units::figure(value / 1e9)),
            Unit::Share => units::percent(value),
            Unit::Ratio => units::figure(value),
            Unit::Count => units::count(value),
        }
    }
}

/// The event counts of a request, or of a function's samples, from which `RATIOS` are computed.
pub struct EventCounts<'a> {
    /// Gives an event's count by its name, or `None` for an event that was not measured.
    pub count: &'a dyn Fn(&str) -> Option<f64>,
    /// The CPU's formula for the share of cycles stalled on memory, if it has one.
    pub stall_formula: Option<&'a StallFormula>,
}

impl EventCounts<'_> {
    fn quotient(&self, numerator: &str, denominator: &str) -> Option<f64> {
        ratio((self.count)(numerator)?, (self.count)(denominator)?)
    }
}

/// The value of each of `RATIOS`, which is None unless the events behind it were measured.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Ratios(BTreeMap<&'static str, Option<f64>>);

impl Ratios {
    pub fn of(counts: &EventCounts) -> Ratios {
        Ratios(RATIOS.iter().map(|metric| (metric.name, (metric.value)(counts))).collect())
    }

    pub fn get(&self, metric: &Metric) -> Option<f64> {
        self.0.get(metric.name).copied().flatten()
    }

    pub fn format(&self, metric: &Metric) -> Option<String> {
        self.get(metric).map(|value| metric.unit.format(value))
    }

    /// The metrics that have a value in at least one of `all`.
    pub fn measured_in<'r>(all: impl Iterator<Item = &'r Ratios> + Clone) -> Vec<&'static Metric> {
        RATIOS.iter().filter(|metric| all.clone().any(|ratios| ratios.get(metric).is_some())).collect()
    }
}

impl JsonSchema for Ratios {
    fn schema_name() -> Cow<'static, str> {
        "Ratios".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let property = |metric: &Metric| {
            let description = format!("{} Null unless its events were measured.", metric.meaning);
            (
                metric.name,
                json_schema!({ "description": description, "type": ["number", "null"], "format": "double" }),
            )
        };
        let properties: BTreeMap<&str, Schema> = RATIOS.iter().map(property).collect();
        let required: Vec<&str> = RATIOS.iter().map(|metric| metric.name).collect();
        json_schema!({ "type": "object", "properties": properties, "required": required })
    }
}
