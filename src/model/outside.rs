//! Holds "outside" figures: numbers that cachelens did not measure, which `compare` reads from spreadsheets
//! and from the output of load generators.

use super::{Amount, Band};
use std::collections::BTreeMap;

/// One run's number for one metric, from another tool or a publication.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutsideFigure {
    /// The file and line, for messages.
    pub place: String,
    pub metric: String,
    /// The class of requests that the figure is about, or `None` for all requests.
    pub route: Option<String>,
    /// The range of CPU utilisation in which the figure was measured, or `None` for the whole run.
    pub band: Option<Band>,
    /// The number, or `None` where the run failed or its cell is empty.
    pub amount: Option<Amount>,
    /// The row's other cells, by their columns' names.
    pub labels: BTreeMap<String, String>,
}

impl OutsideFigure {
    /// The labels that say when a row was measured.
    pub const TIME_LABELS: [&str; 5] = ["time", "timestamp", "date", "datetime", "day"];
    /// The labels that say how a run ended.
    pub const OUTCOME_LABELS: [&str; 3] = ["status", "result", "outcome"];
    /// The labels that number a run.
    pub const RUN_LABELS: [&str; 9] =
        ["run", "run_id", "pair", "trial", "repeat", "iteration", "sample", "id", "#"];
    /// The labels that hold free text.
    pub const NOTE_LABELS: [&str; 5] = ["source", "note", "notes", "comment", "comments"];

    /// Whether the metric's name shows that it counts failures, of which a good run has none.
    pub fn counts_failures(metric: &str) -> bool {
        ["error", "fail", "timeout", "drop", "retries", "unanswered", "4xx", "5xx"]
            .iter()
            .any(|word| metric.contains(word))
    }
}
