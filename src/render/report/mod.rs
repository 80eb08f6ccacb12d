//! Lays out `cachelens report`: on one screen, in full, or as a page. A group is the recordings of one proxy
//! on one generation (model of server).

mod brief;
mod cache;
pub(super) mod cpu;
mod curve;
mod data;
mod details;
mod finding;
mod gaps;
mod hosts;
pub(super) mod latency;
mod load;
mod page;
mod samples;
#[cfg(test)]
mod tests;
pub(super) mod waits;

pub use brief::brief;
pub use gaps::describe_unavailable;
pub use page::html;

use super::document::{Document, Tone};
use super::words::file_name;
use crate::analysis::{Group, RecordingReport, Report};

/// The shortest name that tells a group from the others.
fn name<'g>(group: &'g Group, all: &[Group]) -> &'g str {
    if all.iter().all(|other| other.place == group.place) { &group.subject } else { &group.title }
}

fn title_with_file(title: &str, report: &RecordingReport) -> String {
    format!("{title} in {}", file_name(&report.file))
}

/// Starts a document with the first few findings of each group. A group's first is its headline.
fn with_findings(report: &Report, max_for_a_group: usize) -> Document {
    let mut document = Document::new("cachelens report");
    for group in &report.groups {
        for (rank, sentence) in finding::findings(group, report).iter().take(max_for_a_group).enumerate() {
            document.add_finding(sentence, if rank == 0 { Tone::Neutral } else { Tone::Aside });
        }
    }
    if let [first, ..] = &report.unreadable[..] {
        let count = report.unreadable.len();
        let sentence = format!("Files that could not be read are left out: {count}, starting with {first}.");
        document.add_finding(&sentence, Tone::Aside);
    }
    document
}

/// The findings, and then every figure.
pub fn full(report: &Report) -> Document {
    let mut document = with_findings(report, usize::MAX);
    document.details = details::sections(report, |group| group.title.clone());
    document
}
