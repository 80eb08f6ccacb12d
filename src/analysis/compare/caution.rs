//! Defines the warnings that a comparison can carry, and their text. The `checks` module finds those that
//! apply.

use super::pair::{Pair, Role};
use crate::analysis::sentence::serialize_as_display;
use crate::model::units::{count, percent};
use std::fmt;

/// A reason to doubt a comparison. A side is the baseline or the candidate, outside figures come from a CSV
/// file, and a band is a range of the host's CPU utilisation.
#[derive(Clone, Debug)]
pub enum Caution {
    NeverRestarted,
    OneRunEach,
    OutsideWithoutRepeats,
    NotInTurns,
    SameSideAlwaysFirst,
    OneHostEach,
    DifferentLoads {
        utilisation: Pair<f64>,
        requests_per_second: Pair<f64>,
    },
    NoSharedBand,
    DifferentOutsideLoads {
        utilisation_ratio: f64,
    },
    /// `share` of one side's requests are on routes that the other side lacks. `routes` names a few of them.
    UnsharedRoutes {
        side: Role,
        share: f64,
        routes: Vec<String>,
    },
    /// `moved_share` of the requests would have to change route for both sides to have the same proportions.
    DifferentMix {
        moved_share: f64,
    },
    TscAndPmuCycles,
    DifferentSources {
        counter: String,
        sources: Vec<String>,
    },
    /// A side's only usable recordings are of cache experiments, which disturb costs.
    AllDisturbed {
        side: String,
    },
    /// Only some runs had a limit on the profiler's overhead.
    OnlySomeBudgeted,
    /// Only some runs know how long requests lay in their sockets' queues.
    OnlySomeQueueTimes,
    /// Some runs followed requests with uprobes, and some at their socket calls.
    DifferentAccounting,
    /// The candidate has fewer runs than the baseline. The pair holds each side's number of runs.
    FewerRuns(Pair<usize>),
    /// The names suggest that the side called `likely` was meant to be the baseline.
    BaselineInDoubt {
        likely: String,
    },
    /// `suggestion` is a question such as "did you mean `cpu_ns`?".
    MisspeltMetric {
        metric: String,
        suggestion: String,
    },
}

serialize_as_display!(Caution);

impl fmt::Display for Caution {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Caution::NeverRestarted => "A side's runs are all of one process, so the intervals leave out what a restart changes. Restart it for each run.",
            Caution::OneRunEach => "With one run a side, an interval shows only how that run varied within itself. It can't show how a restart, \
                 memory layout or the time of day moves the result. Record each side at least three times, in turns.",
            Caution::OutsideWithoutRepeats => "Outside figures without repeats have no interval, so nothing here tells a difference from noise.",
            Caution::NotInTurns => "The sides did not take turns, so any drift between their times reads as a difference. Run them in the order A B B A.",
            Caution::SameSideAlwaysFirst => "The same side ran first in every pair, so a steady drift reads as a difference. Run them in the order A B B A.",
            Caution::OneHostEach => "With one host a side, this compares those two hosts. It can't show how other hosts of their kinds differ.",
            Caution::NoSharedBand => "The sides share no band of utilisation, so their latencies are not comparable.",
            Caution::TscAndPmuCycles => "Some cycles are from the TSC and some from the PMU, so they are not compared.",
            Caution::OnlySomeBudgeted => "Only some runs had a budget. The probes slowed the others more, which shows in latency and throughput.",
            Caution::OnlySomeQueueTimes => "Some runs lack the time in the socket's queue, so latency is compared without it, and a worker's stalls may not show.",
            Caution::DifferentAccounting => "Some runs followed requests with uprobes and some at their socket calls, so the intervals of costs are wider. \
                 Record both sides with `--uprobes` to narrow them.",
            Caution::DifferentLoads { utilisation, requests_per_second: rates } => return write!(f,
                "The sides ran at different loads: {} busy at {} requests a second, against {} at {}. Trust costs per request, and latency within a band.",
                percent(utilisation.baseline), count(rates.baseline), percent(utilisation.candidate), count(rates.candidate)),
            Caution::DifferentOutsideLoads { utilisation_ratio } => return write!(f,
                "The candidate ran at {utilisation_ratio:.2} times the baseline's utilisation. Trust requests_per_cpu, not throughput."),
            Caution::UnsharedRoutes { side, share, routes } => return write!(f,
                "{} of the {}'s requests are left out, on routes that the other side lacks: {}.",
                percent(*share), side.name(), routes.join(", ")),
            Caution::DifferentMix { moved_share } => return write!(f,
                "The mix of routes differs by {}. The overall figures are at the baseline's mix.", percent(*moved_share)),
            Caution::DifferentSources { counter, sources } => return write!(f, "{counter} comes from different events: {}.", sources.join(" and ")),
            Caution::FewerRuns(Pair { baseline, candidate }) => return write!(f,
                "The candidate has {candidate} runs and the baseline {baseline}. If a run failed and was left out, the result flatters the candidate."),
            Caution::BaselineInDoubt { likely } => return write!(f,
                "By their names, the sides are the wrong way round. Pass `--against {likely}`, or name the side that is meant."),
            Caution::MisspeltMetric { metric, suggestion } => return write!(f, "No side has the policy's metric `{metric}`; {suggestion}"),
            Caution::AllDisturbed { side } => return write!(f,
                "Costs are not compared, because an experiment disturbed all of {side}. Use `cachelens record` for them."),
        })
    }
}
