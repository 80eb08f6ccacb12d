//! Divides a host's CPU utilisation into three ranges, called bands. Queues grow with utilisation, so
//! latencies are comparable only within one band.

use schemars::JsonSchema;
use serde::Serialize;

/// A range of a host's CPU utilisation: low is under 30%, and high is 60% or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Band {
    Low,
    Medium,
    High,
}

impl Band {
    pub const ALL: [Band; 3] = [Band::Low, Band::Medium, Band::High];
    pub const EXPLANATION: &str =
        "A band is the host's CPU utilisation: low is under 30%, and high is 60% or more.";

    /// The band of a utilisation, which is a share from 0 to 1.
    pub fn of(utilisation: f64) -> Band {
        Band::ALL[usize::from(utilisation >= 0.3) + usize::from(utilisation >= 0.6)]
    }

    /// Whether `utilisation` is in `band`. A `band` of `None` admits any utilisation, even an unknown one.
    pub fn admits(band: Option<Band>, utilisation: Option<f64>) -> bool {
        band.is_none() || utilisation.map(Band::of) == band
    }

    pub fn name(self) -> &'static str {
        ["low", "medium", "high"][self as usize]
    }

    pub fn parse(text: &str) -> Result<Band, String> {
        let found = Band::ALL.into_iter().find(|band| band.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| {
            format!("unknown band `{text}`; {}", super::did_you_mean(text, Band::ALL.map(Band::name)))
        })
    }
}
