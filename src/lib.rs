//! An eBPF profiler for production proxies. The command line is the interface; see the README.

mod analysis;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
mod capture;
mod cli;
mod cost;
mod decode;
mod doctor;
mod host;
#[cfg(test)]
mod layers;
mod model;
mod profiles;
mod proxies;
mod render;
#[cfg(any(test, feature = "bench"))]
mod simulation;
mod store;
mod target;
#[cfg(test)]
mod testing;

pub use cli::run;
