//! Defines the notes that explain or qualify the verdict on one rule of a policy, and their text.

use super::design::Basis;
use crate::analysis::sentence::serialize_as_display;
use std::fmt;

/// A remark on a verdict. Units are the runs, pairs of runs or hosts behind a ratio. Outside figures come
/// from a CSV file, and a band is a range of the host's CPU utilisation.
#[derive(Clone, Debug)]
pub enum Note {
    TooFewUnits {
        needed: usize,
        present: usize,
        basis: Basis,
    },
    MoreUnitsWouldSettle {
        more: usize,
        basis: Basis,
    },
    TooNearTheLimit,
    OnOutsideFigures,
    OnOutsideFiguresWithoutRepeats,
    OnOneRunEach,
    /// The baseline or the candidate lacks the metric. `suggestion` is a question such as "did you mean
    /// `cpu_ns`?".
    NotMeasured {
        suggestion: Option<String>,
    },
    TooFewRequestsForPercentile,
    RouteNotShared {
        route: String,
    },
    BandNotShared,
}

serialize_as_display!(Note);

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const NOT_MEASURED: &str = "it was not measured on both sides";
        match self {
            Note::TooFewUnits { needed, present, basis } => {
                write!(f, "it needs at least {needed} {}, and has {present}", basis.units())
            }
            Note::MoreUnitsWouldSettle { more, basis } => {
                write!(f, "about {more} more {} would settle it, if the ratio holds", basis.units())
            }
            Note::TooNearTheLimit => write!(f, "it is too near the limit for more data to settle it"),
            Note::OnOutsideFigures => write!(f, "on outside figures"),
            Note::OnOutsideFiguresWithoutRepeats => {
                write!(f, "on outside figures without repeats, so with no interval")
            }
            Note::OnOneRunEach => write!(f, "on one run a side, which can't show how runs differ"),
            Note::NotMeasured { suggestion: None } => write!(f, "{NOT_MEASURED}"),
            Note::NotMeasured { suggestion: Some(question) } => write!(f, "{NOT_MEASURED}; {question}"),
            Note::TooFewRequestsForPercentile => {
                write!(f, "{NOT_MEASURED}; a run needs ten requests beyond a percentile")
            }
            Note::RouteNotShared { route } => write!(f, "the sides do not both have it for {route}"),
            Note::BandNotShared => write!(f, "the sides did not both run in that band of utilisation"),
        }
    }
}
