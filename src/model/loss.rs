use serde::{Deserialize, Serialize};

/// Every way to lose data, other than dropped samples and cut stacks, which are counted by event.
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
}

impl Loss {
    /// The JSON key, and what one count means.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Loss::RingFull => ("ring-full", "records dropped because the ring buffer was full"),
            Loss::RequestTableFull => {
                ("request-table-full", "requests missed because too many were in flight")
            }
            Loss::ProcessTableFull => {
                ("process-table-full", "processes or threads that could not be tracked")
            }
            Loss::NoStart => ("no-start", "requests that began before the probes were live, or never parsed"),
            Loss::NoEnd => ("no-end", "requests still in flight when their probes or their process stopped"),
            Loss::RouteUnreadable => {
                ("route-unreadable", "requests in (other) because their path was unreadable")
            }
            Loss::RouteTableFull => {
                ("route-table-full", "requests in (other) because --max-routes was reached")
            }
            Loss::RuleUndecided => (
                "rule-undecided",
                "times that a --route rule was passed over, because the method or the host was unreadable",
            ),
            Loss::UnprobedMicroseconds => {
                ("unprobed-microseconds", "µs of CPU time that new workers used before their probes were in")
            }
            Loss::WorkerTableFull => ("worker-table-full", "requests left out of the view by worker"),
            Loss::CounterDiscarded => ("counter-discarded", "spans in which a counter failed or did not run"),
            Loss::ProcessNotProbed => ("process-not-probed", "processes that the probes could not attach to"),
        }
    }
}
