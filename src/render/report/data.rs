//! Lays out the kinds of data to blame for the cache misses on a generation (model of server), and the cache
//! lines that several workers write.

use crate::analysis::{ContendedLine, DataCost, Sensitivity};
use crate::model::units::{bytes, count, percent};
use crate::render::document::{Block, Table};
use crate::render::words::{shorten, size, times, whole_percent, with_range};

/// The least share of the bytes, or of the misses, that puts a kind of data in the short table. The value is
/// a judgement: a lower one would spend the screen's few rows on data that is not worth shrinking.
const NOTABLE_SHARE: f64 = 0.03;
/// The least share of the CPU time that makes contention a finding, though the full report lists all of it.
/// It is a round figure, below which a cure would gain little.
const NOTABLE_CONTENTION: f64 = 0.01;
/// Packing the data is suggested if a thread uses no more than this share of each cache line. The value is a
/// judgement, set a little under a half so that packing could at least halve the data.
const SPARSE_SHARE: f64 = 0.4;

fn title(sensitivity: &Sensitivity) -> String {
    match &sensitivity.target {
        Some(target) if target.fits_at_bytes.is_some() => {
            format!("Data to blame for the misses on {}", target.title)
        }
        _ => "Data in the working set".into(),
    }
}

/// The few kinds that matter most, in columns that fit a screen.
pub fn brief_block(sensitivity: &Sensitivity, max_rows: usize) -> Block {
    let mut table = Table::new(&["data"], &["size", "shared", "misses", "line used"]).and(&["touched by"]);
    let all_bytes = sensitivity.working_set_bytes.map_or(0.0, |size| size.value);
    let is_notable = |kind: &&DataCost| {
        kind.bytes.value >= NOTABLE_SHARE * all_bytes
            || kind.miss_share.is_some_and(|share| share.value >= NOTABLE_SHARE)
    };
    for kind in sensitivity.data.iter().filter(is_notable).take(max_rows) {
        let figures = [
            Some(bytes(kind.bytes.value)),
            kind.shared_share.map(whole_percent),
            kind.miss_share.map(|share| with_range(share, whole_percent)),
            kind.line_used.map(whole_percent),
            kind.functions.first().map(|name| shorten(name)),
        ];
        table.push_named(&shorten(&kind.name), figures.map(Option::unwrap_or_default));
    }
    Block::of_table(&title(sensitivity), table.without_empty_columns())
}

pub fn full_block(sensitivity: &Sensitivity) -> Block {
    let head = ["size", "shared", "line used", "modelled misses", "cost if halved", "loss recovered"];
    let mut table = Table::new(&["data"], &head).and(&["touched by"]);
    for kind in &sensitivity.data {
        let figures = [
            Some(size(kind.bytes)),
            kind.shared_share.map(whole_percent),
            kind.line_used.map(whole_percent),
            kind.misses_per_request.map(|misses| with_range(misses, |misses| count(misses.round()))),
            Some(times(kind.if_halved.cost_ratio)),
            kind.if_halved.loss_recovered.map(|share| with_range(share, whole_percent)),
            Some(functions(&kind.functions)),
        ];
        table.push_named(&kind.name, figures);
    }
    let note = "Halving keeps the number of accesses. The cost is then a request's over that on this host, and the loss is \
        the cost over the generation's predecessor.";
    Block::new(&title(sensitivity), table, &[note])
}

/// The first two of these functions. The JSON has the rest.
fn functions(names: &[String]) -> String {
    Vec::from_iter(names.iter().take(2).map(|name| shorten(name))).join(", ")
}

pub fn contention_block(sensitivity: &Sensitivity) -> Block {
    let mut table = Table::new(&["data"], &["CPU time"]).and(&["words", "written by"]);
    for ContendedLine { name, functions: writers, time_share, is_false_sharing } in
        &sensitivity.contended_lines
    {
        let words = if *is_false_sharing { "different" } else { "the same" };
        table.push([name.clone(), percent(*time_share), words.into(), functions(writers)]);
    }
    let note =
        "No cache size cures this, and more workers make it worse. Where the words differ, padding does.";
    Block::new("Lines that several workers write", table, &[note])
}

/// Says what would make the working set fit the target generation (the one with the most threads), unless it
/// fits already.
pub fn describe_remedy(sensitivity: &Sensitivity) -> Option<String> {
    let target = sensitivity.target.as_ref()?;
    let fits = format!("It would fit {} at about {}", target.title, bytes(target.fits_at_bytes?.value));
    let recovered = |kind: &DataCost| kind.if_halved.loss_recovered.map(|share| share.value);
    let best = sensitivity.data.iter().filter(|kind| recovered(kind).is_some());
    let best =
        best.max_by(|a, b| recovered(a).partial_cmp(&recovered(b)).unwrap_or(std::cmp::Ordering::Equal))?;
    let user = best.functions.first().map_or(String::new(), |name| format!(" that {} uses", shorten(name)));
    let packing = best.line_used.filter(|&share| share <= SPARSE_SHARE);
    let packing = packing
        .map_or(String::new(), |share| format!(" Only {} of each line is used.", whole_percent(share)));
    Some(format!(
        "{fits}. Halving the {}{user} would recover {} of the loss.{packing}",
        shorten(&best.name),
        whole_percent(recovered(best)?)
    ))
}

pub fn describe_contention(sensitivity: &Sensitivity) -> Option<String> {
    let line = sensitivity.contended_lines.first().filter(|line| line.time_share >= NOTABLE_CONTENTION)?;
    let place = line.functions.first().map_or(String::new(), |name| format!(" in {}", shorten(name)));
    Some(format!(
        "Its workers all write to {}{place}, which takes {} of the CPU time. No cache size cures that.",
        shorten(&line.name),
        whole_percent(line.time_share)
    ))
}
