//! Writes profiles in other tools' formats.

pub mod firefox;
pub mod otlp;
pub mod pprof;
mod tables;

use super::flamegraph;
use crate::analysis::{Profile, Weight};
use crate::model::{Event, EventUse};
use flate2::write::GzEncoder;
use std::io::{self, Write};

/// What a profile's weights measure, in the words that pprof and OpenTelemetry share.
struct Measure<'p> {
    name: &'p str,
    unit: &'static str,
    /// The mean weight of a sample. It is `None` where a weight is not the distance between samples.
    period: Option<u64>,
}

impl<'p> Measure<'p> {
    fn of(profile: &Profile<'p>) -> Measure<'p> {
        let Event { name, usage, .. } = profile.event;
        let is_periodic =
            profile.by == Weight::Period && *usage == EventUse::Sampled && name != Event::OFF_CPU;
        Measure {
            name: if name == Event::CPU_TIME { "cpu" } else { name },
            unit: match flamegraph::unit(profile) {
                "ns" => "nanoseconds",
                "cycles" => "cycles",
                _ => "count",
            },
            period: is_periodic.then(|| (profile.weight() / profile.samples() as f64).round() as u64),
        }
    }
}

pub fn gzip(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes)?;
    encoder.finish()
}
