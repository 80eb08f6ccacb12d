//! Holds "outside" figures: numbers that cachelens did not measure, which `compare` reads from CSV files.

use super::Band;
use std::collections::BTreeMap;

/// One number from another tool or a publication.
#[derive(Clone, Debug, PartialEq)]
pub struct OutsideFigure {
    /// The file and line, for messages.
    pub place: String,
    pub metric: String,
    /// The class of requests that the figure is about, or `None` for all requests.
    pub route: Option<String>,
    /// The range of CPU utilisation in which the figure was measured, or `None` for the whole run.
    pub band: Option<Band>,
    pub amount: Amount,
    /// The row's other cells, by their columns' names.
    pub labels: BTreeMap<String, String>,
}

/// A number as it was written in a cell, with its unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Amount {
    pub value: f64,
    /// The unit in lower case, which is empty for a bare number.
    pub unit: String,
    /// Whether the number was written with a sign, which marks a relative change such as `+62%`.
    pub signed: bool,
}
