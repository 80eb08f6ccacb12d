//! Names the ways in which capture can lose data, so that each is counted and reported.

use super::units::serde_name;
use serde::{Deserialize, Serialize};

/// A way to lose data, which `Loss::meaning` explains. Dropped samples and truncated stacks are not here,
/// since they are counted by event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    RingFull,
    RequestTableFull,
    ProcessTableFull,
    NoStart,
    NoEnd,
    RouteUnreadable,
    RouteTableFull,
    CounterDiscarded,
    ProcessNotProbed,
    WorkerTableFull,
    RuleUndecided,
    UnprobedMicroseconds,
    PeerTableFull,
}

impl Loss {
    /// The loss's name as a JSON key.
    pub fn name(self) -> String {
        serde_name(self)
    }

    /// The words that follow the count in a report.
    pub fn meaning(self) -> &'static str {
        match self {
            Loss::RingFull => "records dropped because the ring buffer was full",
            Loss::RequestTableFull => "requests missed because too many were in flight",
            Loss::ProcessTableFull => "processes or threads that could not be tracked",
            Loss::NoStart => "requests that began before the probes were live, or never parsed",
            Loss::NoEnd => {
                "requests still in flight when their probes were detached, or that never reached their end"
            }
            Loss::RouteUnreadable => "requests in (other) because their path was unreadable",
            Loss::RouteTableFull => "requests in (other) because --max-routes was reached",
            Loss::RuleUndecided => {
                "times that a route went without its rule, method or host, because the last two were unreadable"
            }
            Loss::UnprobedMicroseconds => "µs of CPU time that new workers used before their probes were in",
            Loss::PeerTableFull => "waits left out of the view by upstream peer",
            Loss::WorkerTableFull => "requests left out of the view by worker",
            Loss::CounterDiscarded => "spans in which a counter failed or did not run",
            Loss::ProcessNotProbed => "processes that the probes could not attach to",
        }
    }
}
