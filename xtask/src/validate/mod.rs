//! Accuracy, against planted answers and outside witnesses.

mod bandwidth;
mod binaries;
mod broken_builds;
mod budget;
mod gate;
mod load;
mod open_loop;
mod reloads;
mod requests;
mod sensitivity;
mod stalls;

use crate::checks::{Bench, Check};
use crate::verdicts::number;

const RUNS: usize = 5;

pub const CHECKS: &[Check] = &[
    ("nginx-cpu", requests::nginx),
    ("pingora-cpu", requests::pingora),
    ("unmixed-cpu", requests::unmixed),
    ("shipped-cpu", requests::shipped),
    ("nginx-sizes", sensitivity::sizes::nginx),
    ("pingora-sizes", sensitivity::sizes::pingora),
    ("steadiness", sensitivity::sizes::steadiness),
    ("proxy-misses", sensitivity::misses::proxies),
    ("program-misses", sensitivity::misses::programs),
    ("contention", sensitivity::costs::contention),
    ("generations", sensitivity::costs::generations),
    ("sharing", sensitivity::sharing::check),
    ("data", sensitivity::data::check),
    ("load", load::check),
    ("growth", sensitivity::growth::check),
    ("watch-overhead", sensitivity::harm::overhead),
    ("watch-killed", sensitivity::harm::killed),
    ("arithmetic", sensitivity::findings::arithmetic),
    ("already-missing", sensitivity::findings::already_missing),
    ("functions", sensitivity::findings::functions),
    ("weak-evictor", sensitivity::findings::weak_evictor),
    ("nginx-budget", budget::nginx),
    ("pingora-budget", budget::pingora),
    ("reloads", reloads::check),
    ("gate", gate::trials),
    ("broken-builds", broken_builds::check),
    ("stalls", stalls::listed),
    ("stall-latency", stalls::latency),
    ("binaries", binaries::check),
    ("bandwidth", bandwidth::compare),
];
