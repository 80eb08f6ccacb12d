//! Finds whether each line that a worker touched is one that the other workers use too.
//!
//! Two processes that have their own copies of a page share nothing in it. Otherwise the word that was
//! touched is watched again on a peer, which is another worker. One register is enough for that, so a peer is
//! asked about four lines in one watch.
//!
//! A word that a second thread of the same process uses is then watched for that thread's writes, and counts
//! as private if there is one. Such a word mostly belongs to a connection whose task moves between threads.
//! More workers serve more connections, so that data grows with the workers as private data does.

use super::busy::Thread;
use super::registers::{Trigger, Watchpoint};
use super::thread::Seen;
use crate::host::clock::now_ns;
use crate::model::{Tid, WATCHED_WORDS, WatchedLine};
use crate::target::resident::is_one_copy;
use std::collections::BTreeMap;

/// A peer is watched for at least this many times as long as the line's own worker took to touch it. That covers a
/// line which is reused more slowly than most of the working set.
const WAIT_FACTOR: u64 = 4;
/// A peer is asked about fewer than four lines once one has waited this long, since the analysis that steers the
/// watch sees a line only once it has its answer.
const LONGEST_DELAY_NS: u64 = 2_000_000_000;

/// A line that waits for a peer's answer.
pub struct Question {
    line: WatchedLine,
    pub word: Watchpoint,
    /// Whether the line's own worker and the peer are threads of one process.
    is_of_one_process: bool,
    asked_ns: u64,
}

impl Question {
    /// The CPU time in which a peer would very likely touch the word, if it uses it as the line's own worker does.
    /// `reuse_ns` is the time in which a thread touches its working set.
    pub fn watch_ns(&self, reuse_ns: u64) -> u64 {
        reuse_ns.max(WAIT_FACTOR * self.line.touches_ns[0])
    }
}

/// The questions that wait for each peer.
#[derive(Default)]
pub struct Questions(BTreeMap<Tid, Vec<Question>>);

impl Questions {
    /// Asks one of `peers` about the word at which `own` first touched a line. Returns the line at once if
    /// the page's mapping settles the question, or if there is no peer to ask.
    pub fn ask(
        &mut self,
        line: WatchedLine,
        own: Thread,
        word: u64,
        peers: &[Thread],
        random: &mut fastrand::Rng,
    ) -> Option<WatchedLine> {
        let has_room =
            |peer: &&Thread| self.0.get(&peer.tid).is_some_and(|asked| asked.len() % WATCHED_WORDS > 0);
        let Some(peer) = peers.iter().find(has_room).or_else(|| random.choice(peers)) else {
            return Some(line);
        };
        match is_one_copy([own.pid, peer.pid], word) {
            Some(true) => {
                let (word, is_of_one_process) = (Watchpoint::on_access(word), own.pid == peer.pid);
                self.0.entry(peer.tid).or_default().push(Question {
                    line,
                    word,
                    is_of_one_process,
                    asked_ns: now_ns(),
                });
                None
            }
            is_shared => Some(WatchedLine { is_shared, ..line }),
        }
    }

    /// The questions that a thread should answer now, if any.
    pub fn take_for(&mut self, tid: Tid) -> Option<Vec<Question>> {
        let asked = self.0.get_mut(&tid)?;
        let is_due = asked.len() >= WATCHED_WORDS || now_ns() > asked.first()?.asked_ns + LONGEST_DELAY_NS;
        is_due.then(|| asked.drain(..asked.len().min(WATCHED_WORDS)).collect())
    }

    /// Takes what a peer's watch saw, and returns the lines that are now settled.
    pub fn answer(&mut self, peer: Tid, questions: Vec<Question>, seen: &Seen) -> Vec<WatchedLine> {
        let waiting = self.0.entry(peer).or_default();
        // A watch that was cut short is repeated whole. Keeping its answers would favour words that fire.
        if seen.was_cut_short {
            waiting.splice(..0, questions);
            return Vec::new();
        }
        let settled = |question: Question| {
            let has_fired = seen.touches.iter().any(|touch| touch.address == question.word.address);
            let is_shared = match question.word.trigger {
                Trigger::ReadOrWrite if has_fired && question.is_of_one_process => {
                    waiting.push(Question { word: Watchpoint::on_write(question.word.address), ..question });
                    return None;
                }
                Trigger::ReadOrWrite => has_fired,
                Trigger::Write => !has_fired,
            };
            Some(WatchedLine { is_shared: Some(is_shared), ..question.line })
        };
        questions.into_iter().filter_map(settled).collect()
    }

    /// Gives up on the peers that are no longer watched, and returns their lines with no answer.
    pub fn abandon(&mut self, is_watched: impl Fn(Tid) -> bool) -> Vec<WatchedLine> {
        let gone = self.0.iter_mut().filter(|(tid, _)| !is_watched(**tid));
        gone.flat_map(|(_, asked)| asked.drain(..)).map(|question| question.line).collect()
    }
}
