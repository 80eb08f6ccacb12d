//! Lays out the report that fits one screen: the findings, the cost on each generation (model of server), the
//! dearest routes, the data or the code to blame, what to keep in mind, and the next command to run. A group
//! is the recordings of one proxy on one generation.

use super::{cache, cpu, data, finding, gaps, load, with_findings};
use crate::analysis::{Group, Report, Work, WorstStalls};
use crate::render::document::{Block, Document, Part};
use crate::render::words::shorten;

const COLUMNS: usize = 100;
/// The lines that the report of one group may take, which is one screen by judgement.
const LINES_FOR_ONE: usize = 40;
/// The lines that the report of several groups may take. The value is a judgement: fewer would cut the rows
/// of each table, and more would scroll the findings off a tall screen.
const LINES_FOR_SEVERAL: usize = 54;
/// The most routes, functions and cautions that are listed. There are fewer where the screen would overflow.
const MAX_ROWS: usize = 5;
/// The fewest generations, which leaves room for the variants of the newest and for its predecessor.
const MIN_GENERATIONS: usize = 4;
/// The most generations whose figures under load are listed, which leaves room for the variants of the newest.
const MAX_LOADED_GENERATIONS: usize = 3;
/// A function with this share of all the CPU time is the next thing to look into. The value is a judgement.
const DOMINANT_SHARE: f64 = 0.25;

pub fn brief(report: &Report) -> Document {
    let max_lines = if report.groups.len() > 1 { LINES_FOR_SEVERAL } else { LINES_FOR_ONE };
    let fits = |document: &Document| document.terminal(false).lines().count() <= max_lines;
    (2..=MAX_ROWS)
        .rev()
        .map(|rows| with_rows(report, rows))
        .find(fits)
        .unwrap_or_else(|| with_rows(report, 1))
}

fn with_rows(report: &Report, rows: usize) -> Document {
    let is_alone = report.groups.len() == 1;
    let mut document = with_findings(report, if is_alone { rows.max(2) } else { 1 });
    document.width = Some(COLUMNS);
    let mut blocks = cache::generations_overview(&report.groups, rows.max(MIN_GENERATIONS));
    if let [Group { sensitivity: Some(found), .. }] = &report.groups[..] {
        blocks.extend(Some(load::overview(found, rows.min(MAX_LOADED_GENERATIONS))).filter(Block::has_rows));
    }
    for group in &report.groups {
        let name = if group.generation.is_some() { &group.title } else { super::name(group, &report.groups) };
        blocks.extend(cpu::parts_block(group, &format!("CPU time of {}", shorten(name)), rows));
        let breakdown = &group.breakdown;
        // The table of data names functions too, so it stands in for the table of code.
        let for_cache = group.sensitivity.as_ref().map(|found| match found.data.is_empty() {
            true => cache::culprits_block(found, rows),
            false => data::brief_block(found, rows),
        });
        let for_cpu = || {
            let block = cpu::culprits_block("Code to blame", &breakdown.culprits, breakdown.samples, rows);
            (breakdown.samples > 0).then_some(block)
        };
        let blame = for_cache.filter(Block::has_rows).or_else(for_cpu);
        blocks.extend(
            blame.map(|block| if is_alone || !block.has_rows() { block } else { block.without_notes() }),
        );
    }
    let cautions = Block::of_notes("Keep in mind", &gaps::cautions(report, rows.div_ceil(2)));
    blocks.extend(Some(cautions).filter(|block| !block.is_empty()));
    blocks.extend(report.groups.first().map(|group| next_step(group, report)));
    document.parts = blocks.into_iter().map(Part::Block).collect();
    document
}

/// Quotes a word for a shell, since a route or a file's name may hold anything.
fn quoted(word: &str) -> Option<String> {
    shlex::try_quote(word).ok().map(Into::into)
}

/// Chooses the command that follows best from the findings of the first group.
fn next_step(group: &Group, report: &Report) -> Block {
    let files = || {
        let names =
            report.recordings.iter().map(|found| quoted(&found.file).filter(|_| found.merged.is_none()));
        Some(names.collect::<Option<Vec<_>>>()?.join(" "))
    };
    let first = &report.recordings[group.recordings[0]];
    let experiment =
        |flags| Some(format!("sudo cachelens sensitivity --name {} {flags}", quoted(&first.program)?));
    let flamegraph = |route: Option<&str>| {
        let filter =
            route.map_or(Some(String::new()), |route| Some(format!(" --route {}", quoted(route)?)))?;
        (
            "see this code with its callers",
            files().map(|files| format!("cachelens flamegraph {files}{filter}")),
        )
            .into()
    };
    let largest = group.breakdown.parts.first().map(|part| &part.work);
    let has_dominant_function =
        group.breakdown.culprits.first().is_some_and(|found| found.share >= DOMINANT_SHARE);
    let step = match (&group.sensitivity, finding::stall(group, report), largest) {
        _ if report.groups.len() > 1 => None,
        (Some(found), ..) if found.working_set_bytes.is_none() => {
            Some(("try for longer", experiment("-d 3m")))
        }
        (Some(_), ..) => None,
        (None, Some(WorstStalls { route, culprit: Some(_), is_blocked: false, .. }), _) => {
            flamegraph(route.as_deref())
        }
        (None, _, Some(Work::Route(_))) if !has_dominant_function => {
            Some(("learn the cost on other hosts, with no pause", experiment("--method watch")))
        }
        _ if group.functions.is_empty() => None,
        _ => flamegraph(None),
    };
    let page =
        ("make a page to share", files().map(|files| format!("cachelens report {files} --html report.html")));
    let fitting = |(purpose, command): (_, Option<String>)| {
        Some((purpose, command.filter(|command| command.chars().count() + 2 <= COLUMNS)?))
    };
    let (purpose, command) = step
        .and_then(fitting)
        .or_else(|| fitting(page))
        .unwrap_or(("make a page to share, add", "--html report.html".into()));
    Block::of_notes(&format!("`report --full` has every figure. Next, to {purpose}:"), &[command])
}
