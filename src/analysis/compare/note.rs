//! Defines the notes that explain or qualify the verdict on one rule of a policy, and their text.

use super::design::Basis;
use super::pair::Role;
use crate::analysis::reliability::Discrepancy;
use crate::analysis::sentence::serialize_as_display;
use crate::model::Damage;
use crate::model::units::percent;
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
    /// The figure rose from zero in only some of the runs.
    MayBeChance,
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
    /// The other side has the figure, and this one has no value for it.
    OneSideLacks(Role),
    RunsLack {
        side: Role,
        missing: usize,
        runs: usize,
    },
    /// The host ran one side only, although the others ran both.
    HostLacks {
        side: Role,
        host: String,
    },
    BaselineIsZero,
    /// The candidate's value is under the rule's `ignore_below`, which `value` and `unit` give.
    TooSmallToMatter {
        value: f64,
        unit: String,
    },
    NeedsPlainLimit,
    /// The figures can't be converted into the limit's unit. `figures` is their own unit, or `None` if they
    /// are only relative.
    UnitsDiffer {
        figures: Option<String>,
    },
    Damaged {
        file: String,
        damage: Damage,
    },
    Unreliable {
        file: String,
        why: Discrepancy,
    },
    NothingAnswered {
        file: String,
    },
    RouteHung {
        route: String,
        requests: u64,
    },
    /// `share` is the routes' share of the other side's requests, where that is known.
    RoutesLacking {
        side: Role,
        routes: Vec<String>,
        share: Option<f64>,
    },
    /// The host's generation is not known, so it has no profile to depart from.
    NoProfile {
        host: String,
    },
    BaselineInDoubt {
        likely: String,
    },
}

serialize_as_display!(Note);

impl Note {
    /// The qualification, if any, that a pass or a fail needs because of the data that it rests on.
    pub fn on_basis(basis: Basis, is_outside: bool) -> Option<Note> {
        match basis {
            Basis::Single => Some(Note::OnOutsideFiguresWithoutRepeats),
            Basis::WithinRun => Some(Note::OnOneRunEach),
            _ => is_outside.then_some(Note::OnOutsideFigures),
        }
    }
}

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
            Note::MayBeChance => write!(f, "only some runs have any, so more runs are needed to settle it"),
            Note::NeedsPlainLimit => write!(f, "it is a number of hosts; limit it like `at_most = 0`"),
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
            Note::OneSideLacks(side) => write!(f, "the {} has no value for it", side.name()),
            Note::RunsLack { side, missing, runs } => {
                write!(f, "it is missing from {missing} of the {}'s {runs} runs", side.name())
            }
            Note::HostLacks { side, host } => write!(f, "the {} has no value from {host}", side.name()),
            Note::TooSmallToMatter { value, unit } => write!(f, "the candidate is under {value}{unit}"),
            Note::BaselineIsZero => write!(f, "the baseline is zero, so any candidate would match it"),
            Note::UnitsDiffer { figures } => match figures.as_deref() {
                None => write!(f, "the figures are changes, so only a ratio can be limited"),
                Some("") => write!(f, "the figures have no unit; give them one, or leave it off the limit"),
                Some(unit) => write!(f, "the figures are in `{unit}`; give the limit a unit of that kind"),
            },
            Note::Damaged { file, damage } => write!(f, "{file}: {damage}; copy or record it again"),
            Note::Unreliable { file, why } => write!(f, "the figures in {file} are unreliable: {why}"),
            Note::NothingAnswered { file } => write!(f, "no request was answered in {file}"),
            Note::RouteHung { route, requests } => {
                write!(
                    f,
                    "{requests} requests for {route} waited far longer than the baseline's, and none ended"
                )
            }
            Note::RoutesLacking { side, routes, share } => {
                write!(f, "the {} lacks {}", side.name(), routes.join(", "))?;
                share.iter().try_for_each(|&share| {
                    let (share, other) = (percent(share), side.other().name());
                    write!(f, ", with {share} of the {other}'s requests; `max_unshared` can allow that")
                })
            }
            Note::NoProfile { host } => write!(f, "{host} has no known generation, and so no profile"),
            Note::BaselineInDoubt { likely } => {
                write!(f, "`{likely}` sounds like the baseline; say which side is with --against")
            }
        }
    }
}
