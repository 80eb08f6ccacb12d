//! Recognises the words that people and spreadsheets put in a cell where a number might be.

use crate::model::Amount;

fn is_one_of(cell: &str, words: &[&str]) -> bool {
    words.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// Whether the cell says that its run did not finish.
pub fn is_failure(cell: &str) -> bool {
    is_one_of(
        cell,
        &[
            "failed",
            "fail",
            "crashed",
            "crash",
            "error",
            "timeout",
            "timed out",
            "aborted",
            "killed",
            "oom",
            "dnf",
        ],
    )
}

/// Whether the cell says that it has no value.
pub fn is_absent(cell: &str) -> bool {
    let spreadsheet_errors = ["#n/a", "#div/0!", "#value!", "#ref!", "#num!"];
    is_one_of(cell, &["", "-", "–", "—", "?", "n/a", "na", "nan", "null", "undefined"])
        || is_one_of(cell, &spreadsheet_errors)
        || is_failure(cell)
}

/// Whether the cell marks the row that the other rows' percentages are against.
pub fn is_reference(cell: &str) -> bool {
    is_one_of(cell, &["baseline", "base", "ref", "reference"])
}

/// The cell's text without any brackets round it, if that is a unit such as `ms` or `[req/s]`.
pub fn as_unit(cell: &str) -> Option<&str> {
    Some(cell.trim_matches(['(', ')', '[', ']'])).filter(|unit| !unit.is_empty() && Amount::is_unit(unit))
}

/// Whether the word, in lower case, names a row that is computed from other rows.
pub fn is_summary(word: &str) -> bool {
    let sums = ["total", "totals", "sum", "overall", "summary", "aggregated"];
    let statistics = ["average", "avg", "mean", "median", "stdev", "stddev", "std", "dev", "sd"];
    is_one_of(word, &sums)
        || is_one_of(word, &statistics)
        || is_one_of(word, &["delta", "change", "diff", "ratio"])
}

/// Whether the word names a summary row in a table that has other summary rows. Alone, it could as well be a
/// setting.
pub fn is_extreme(word: &str) -> bool {
    is_one_of(word, &["min", "max", "minimum", "maximum"])
}
