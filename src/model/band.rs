use schemars::JsonSchema;
use serde::Serialize;

/// A range of a host's CPU utilisation. Queues grow with utilisation, so latency compares only within one.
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

    pub fn of(utilisation: f64) -> Band {
        Band::ALL[usize::from(utilisation >= 0.3) + usize::from(utilisation >= 0.6)]
    }

    /// Whether a utilisation is in `band`. With no band, every one is, even one that is unknown.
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
