//! The data types that capture, storage and analysis share: what a recording holds, and the totals that are
//! made from it. This module imports nothing else in the crate.

mod amount;
mod band;
mod container;
mod damage;
mod data_kind;
mod error;
mod estimate;
mod experiment;
mod histogram;
mod host;
mod ids;
mod instruction;
mod latency;
mod loss;
mod memory;
mod meta;
mod outside;
mod recording;
mod route_rule;
mod stack;
mod stall;
mod totals;
pub mod units;
mod waits;
mod watch;
mod window;
mod witness;

pub use amount::{Amount, Dimension};
pub use band::Band;
pub use container::{Container, KubernetesNames};
pub use damage::Damage;
pub use data_kind::DataKind;
pub use error::{IDLE_PROXY, UNREADABLE_ROUTES, Unsupported, did_you_mean, suggestion};
pub use estimate::Estimate;
pub use experiment::{
    Bin, Canary, Experiment, Footprint, Latency, Method, Observation, Rejection, Round, Rung, Step,
};
pub use histogram::Histogram;
pub use host::{Conditions, CpuId, Host, L3Domain, LoadedLatency, MemoryBench, NumaNode, Setting};
pub use ids::{BinaryId, ContainerId, EventId, FrameId, InstructionId, Pid, RouteId, StackId, Tid};
pub use instruction::{BinaryBuild, Instruction};
pub use latency::{SlowRequest, Unfinished, WorkerWindow};
pub use loss::Loss;
pub use memory::{Access, L3Traffic, Source, StallFormula};
pub use meta::{Accounting, Budget, Event, EventUse, Merged, Meta};
pub use outside::OutsideFigure;
pub use recording::{Batch, OTHER_ROUTE, Recording, STREAM_ROUTE, Sample};
pub use route_rule::RouteRule;
pub use stack::{Frame, FrameKind, Interner, Line, LuaMode, Place, Stack, Truncation};
pub use stall::{Stall, StalledStack};
pub use totals::{
    CounterTotals, Gauge, Quantities, Quantity, RouteTotals, TimeAverage, Totals, TotalsByLoad,
};
pub use waits::{Blocker, PeerWaits};
pub use watch::{
    CodeLines, LINE_BYTES, MissTimes, SURVEY_PASSES, Steering, Stratum, WATCHED_WORDS, WORDS_IN_LINE,
    WatchMeasurements, WatchedLine, Writer, WrittenLine,
};
pub use window::{EstimatedOverhead, RouteWindow, Statuses, Window};
pub use witness::Witness;
