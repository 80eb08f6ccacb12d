//! Defines a stall: a time for which one request held its worker, so that the worker served no other.

use super::{LuaMode, Pid, RouteId, StackId, Tid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// The time of the stall's first sample, since the recording began.
    pub seen_ns: u64,
    pub pid: Pid,
    pub tid: Tid,
    /// The request's route. It is `None` for work that has none, such as a timer's, or where it is not known.
    pub route: Option<RouteId>,
    pub running_ns: u64,
    /// The time for which the worker was asleep in a call.
    pub blocked_ns: u64,
    /// Where the time went. The list is empty if the worker was not sampled.
    pub stacks: Vec<StalledStack>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StalledStack {
    pub stack: StackId,
    pub lua: Option<LuaMode>,
    pub ns: u64,
}

impl Stall {
    pub fn held_ns(&self) -> u64 {
        self.running_ns.saturating_add(self.blocked_ns)
    }
}
