//! Pure functions from recordings and profiles to results. The structs here are the JSON of `report`.

mod cache;
mod costs;
mod coverage;
mod difference;
mod functions;
mod memory;
mod profile;
mod report;
mod statistics;

pub use cache::{Basis, Finding, GenerationCost, Sensitivity};
pub use costs::{Distribution, RouteCost};
pub use coverage::EventStatus;
pub use difference::Scale;
pub use functions::FunctionCost;
pub use memory::Loads;
pub use profile::{Filter, Profile, Weight};
pub use report::{Group, RecordingReport, Report};
