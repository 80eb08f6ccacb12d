//! Accuracy, against planted answers and outside witnesses.

mod bandwidth;
mod budget;
mod cache;
mod cachegrind;
mod gate;
mod installs;
mod requests;

use crate::checks::{Bench, Check};
use crate::verdicts::number;

const RUNS: usize = 5;

pub const CHECKS: &[Check] = &[
    ("nginx-cpu", requests::nginx),
    ("pingora-cpu", requests::pingora),
    ("working-set", cache::working_set),
    ("layouts", cache::layouts),
    ("arithmetic", cache::arithmetic),
    ("already-missing", cache::already_missing),
    ("functions", cache::functions),
    ("weak-evictor", cache::weak_evictor),
    ("cachegrind", cachegrind::compare),
    ("nginx-budget", budget::nginx),
    ("pingora-budget", budget::pingora),
    ("gate", gate::trials),
    ("installs", installs::check),
    ("bandwidth", bandwidth::compare),
];
