//! Divides a host's CPU utilisation into ranges, called bands. Queues grow with utilisation, so latencies are
//! comparable only within one band.

use std::ops::Range;

/// A named range of a host's CPU utilisation. Bands sort from the quietest to the busiest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Band {
    from_percent: u8,
    to_percent: u8,
    pub name: String,
}

impl Band {
    /// A fleet's totals are stored in steps of this much utilisation, so a band must start and end on one.
    pub const STEP_PERCENT: u8 = 5;

    pub fn new(name: &str, percent: Range<u8>) -> Band {
        Band { from_percent: percent.start, to_percent: percent.end, name: name.trim().to_lowercase() }
    }

    /// The bands that apply unless a policy defines its own.
    pub fn standard() -> Vec<Band> {
        vec![Band::new("low", 0..30), Band::new("medium", 30..60), Band::new("high", 60..100)]
    }

    /// The band that a spreadsheet calls `name`. Its range is empty unless it is a standard band.
    pub fn named(name: &str) -> Band {
        let band = Band::new(name, 100..100);
        Band::standard().into_iter().find(|standard| standard.name == band.name).unwrap_or(band)
    }

    pub fn percent(&self) -> Range<u8> {
        self.from_percent..self.to_percent
    }

    /// Whether `utilisation`, a share from 0 to 1, is in `band`. A `band` of `None` admits any utilisation,
    /// even an unknown one.
    pub fn admits(band: Option<&Band>, utilisation: Option<f64>) -> bool {
        let whole_percent = utilisation.map(|share| (100.0 * share).clamp(0.0, 99.0) as u8);
        band.is_none_or(|band| whole_percent.is_some_and(|percent| band.percent().contains(&percent)))
    }
}

impl serde::Serialize for Band {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name)
    }
}
