//! Analyses the miss curves of the agent's finished recordings for its metrics, on a thread of its own.

use super::SharedMetrics;
use crate::analysis::Sensitivity;
use crate::model::Recording;
use crate::profiles::Profiles;
use crate::store;
use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;

/// The newest recordings are pooled until watchpoints have sampled this many cache lines in them, or until
/// there are `MAX_RECORDINGS`. Both are judgements: more would narrow the confidence intervals, and show a
/// new build later.
const ENOUGH_LINES: usize = 3000;
const MAX_RECORDINGS: usize = 12;

/// Updates the metrics each time that `finished` brings the path of a recording.
pub fn analyse_forever(finished: Receiver<PathBuf>, profiles: Profiles, shared: SharedMetrics) {
    let mut newest_first = VecDeque::new();
    for file in &finished {
        std::iter::once(file).chain(finished.try_iter()).for_each(|file| newest_first.push_front(file));
        newest_first.truncate(MAX_RECORDINGS);
        let mut pooled: Vec<Recording> = Vec::new();
        // The cap on the folder may have removed the older files.
        for recording in newest_first.iter().map_while(|file| store::read(file).ok()) {
            pooled.push(recording);
            if pooled.iter().map(|recording| recording.watched.len()).sum::<usize>() >= ENOUGH_LINES {
                break;
            }
        }
        let found = Sensitivity::of(&Vec::from_iter(&pooled), &profiles);
        shared.update(|metrics| metrics.sensitivity = found);
    }
}
