//! Reads "outside" figures, which are numbers from other tools or from publications: spreadsheets, the output
//! of load generators, and a power meter's log. `docs/outside.md` describes each form.

mod cells;
mod columns;
mod load_reports;
mod load_samples;
mod load_test;
mod numbers;
mod power;
mod sheet;
mod table;
#[cfg(test)]
mod tests;

pub use power::PowerLog;

use crate::model::OutsideFigure;
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

/// The largest file that is read whole. The limit bounds memory, and is far above what a table with one row
/// for each run needs.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// What a file held.
#[derive(Debug, Default)]
pub struct Contents {
    pub figures: Vec<OutsideFigure>,
    /// What the user should know about how the file was read, such as rows or columns that were left out.
    pub remarks: Vec<String>,
}

/// Whether the file's name shows that it holds outside figures, and not a recording.
pub fn is_outside(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["csv", "tsv", "txt", "json", "log"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    })
}

/// Reads a file's figures. The column named by `label` is never a metric.
pub fn read(path: &Path, label: Option<&str>) -> Result<Contents> {
    let contents = || parse(BufReader::new(File::open(path)?), &path.to_string_lossy(), label);
    contents().with_context(|| format!("can't read {}", path.display()))
}

pub(super) fn parse(mut input: impl BufRead, file: &str, label: Option<&str>) -> Result<Contents> {
    let load_tests = match load_samples::Format::of(input.fill_buf()?) {
        Some(format) => vec![format.read(input)?],
        None => {
            let text = read_text(input)?;
            match load_reports::parse(&text)? {
                Some(load_tests) => load_tests,
                None => return table::parse(&text, file, label),
            }
        }
    };
    let figures = load_tests.into_iter().flat_map(|load_test| load_test.into_figures(file)).collect();
    Ok(Contents { figures, remarks: Vec::new() })
}

fn read_text(input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 16 MiB; give one row for each run");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not UTF-8 text; save it as CSV UTF-8");
    Ok(text.into_owned())
}
