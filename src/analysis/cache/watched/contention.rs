//! Lists the cache lines that several workers write. Each write takes the line from the others' caches,
//! however large those are.

use super::touch::watch_samples;
use crate::analysis::blame::Blame;
use crate::analysis::cache::watchings;
use crate::model::{DataKind, Recording, Writer};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The lines of one kind of data that the same functions write.
#[derive(Debug, Serialize, JsonSchema)]
pub struct ContendedLine {
    /// What the lines belong to.
    pub name: String,
    pub functions: Vec<String>,
    /// The share of the CPU time that went on the instructions which use them, on the recorded host.
    pub time_share: f64,
    /// Whether the workers wrote different words, which only lie in the same line.
    pub is_false_sharing: bool,
}

/// The lines, with those that take the most time first. Their time is the mean over the recordings.
pub fn lines(recordings: &[&Recording]) -> Vec<ContendedLine> {
    let mut shares = BTreeMap::<_, f64>::new();
    for &recording in recordings {
        let samples = watch_samples(recording);
        let function = |writer: &Writer| {
            Some(Blame::of(recording, samples.get(&(writer.tid, writer.sample_ns?))?)?.function.label())
        };
        for line in watchings(&[recording]).flat_map(|watching| &watching.written_lines) {
            let functions: BTreeSet<_> = line.writers.iter().filter_map(function).collect();
            let share = f64::from(line.time_share.clamp(0.0, 1.0)) / recordings.len() as f64;
            *shares.entry((line.data.as_ref(), functions, !line.is_same_word)).or_default() += share;
        }
    }
    let line =
        |((data, functions, is_false_sharing), time_share): ((Option<&DataKind>, BTreeSet<_>, _), _)| {
            ContendedLine {
                name: data.map_or("other data".into(), DataKind::to_string),
                functions: functions.into_iter().collect(),
                time_share,
                is_false_sharing,
            }
        };
    let mut lines: Vec<_> = shares.into_iter().map(line).collect();
    lines.sort_by(|a, b| b.time_share.total_cmp(&a.time_share));
    lines
}
