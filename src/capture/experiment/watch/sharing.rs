//! Finds whether each line that a worker touched is one that the other workers use too.
//!
//! Two processes that have their own copies of a page share nothing in it. Otherwise the word that was touched is
//! watched again on a peer, which is another worker. One register is enough for that, so a peer is asked about four
//! lines at once.

use super::busy::Thread;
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
    pub word: u64,
    asked_ns: u64,
}

impl Question {
    /// The CPU time in which a peer would very likely touch the word, if it uses it as the line's own worker does.
    /// `reuse_ns` is the time in which a thread touches its working set.
    pub fn watch_ns(&self, reuse_ns: u64) -> u64 {
        reuse_ns.max(WAIT_FACTOR * self.line.touches_ns[0])
    }

    pub fn answered(self, seen: &Seen) -> WatchedLine {
        let is_shared = seen.touches.iter().any(|touch| touch.address == self.word);
        WatchedLine { is_shared: Some(is_shared), ..self.line }
    }
}

/// The questions that wait for each peer.
#[derive(Default)]
pub struct Questions(BTreeMap<Tid, Vec<Question>>);

impl Questions {
    /// Asks one of `peers` about the word at which `own` first touched a line. Returns the line if that needs no
    /// watch, or if there is no peer to ask.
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
                self.0.entry(peer.tid).or_default().push(Question { line, word, asked_ns: now_ns() });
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

    /// Takes back questions whose watch was cut short. To keep only the answers that had come by then would
    /// overstate the sharing.
    pub fn put_back(&mut self, tid: Tid, questions: Vec<Question>) {
        self.0.entry(tid).or_default().splice(..0, questions);
    }

    /// Gives up on the peers that are no longer watched, and returns their lines with no answer.
    pub fn abandon(&mut self, is_watched: impl Fn(Tid) -> bool) -> Vec<WatchedLine> {
        let gone = self.0.iter_mut().filter(|(tid, _)| !is_watched(**tid));
        gone.flat_map(|(_, asked)| asked.drain(..)).map(|question| question.line).collect()
    }
}
