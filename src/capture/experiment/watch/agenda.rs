//! Decides what each thread's debug registers are used for next, and files what they saw.
//!
//! A watch is one period with watchpoints set. Most are of sampled cache lines, and give the footprint (the
//! bytes touched in a given time). A touched line's data is then named, and another worker is watched to see
//! whether it uses the line too. A few watches are for writes to a line that seems contended.

use super::allocation::{Allocation, LONGEST_WATCH_NS};
use super::busy::Thread;
use super::cohort::{Candidate, Strata};
use super::naming::{Namer, Word};
use super::registers::{WORD_BYTES, Watchpoint};
use super::sharing::{Question, Questions};
use super::thread::{Seen, Watch};
use super::writes::{self, Writes};
use crate::capture::session::Session;
use crate::model::{DataKind, Tid, WATCHED_WORDS, WORDS_IN_LINE, WatchedLine};
use crate::target::resident::Resident;

pub enum Purpose {
    /// To time the first touch of a sampled line.
    Footprint(WatchedLine),
    /// To learn whether this thread uses words that others touched.
    Sharing(Vec<Question>),
    /// To learn whether this thread writes the line at this address.
    Writes(u64),
}

/// The thread whose watch has ended, and what is needed to follow that up.
pub struct Owner<'o> {
    pub thread: Thread,
    /// The resident pages of its process.
    pub resident: &'o Resident,
    /// The other threads that are being watched.
    pub peers: &'o [Thread],
}

pub struct Agenda {
    /// Chooses the stratum and the length of each watch of a sampled line.
    pub allocation: Allocation,
    pub questions: Questions,
    pub writes: Writes,
    namer: Namer,
    random: fastrand::Rng,
}

impl Agenda {
    pub fn new() -> Agenda {
        let (questions, writes, namer) = Default::default();
        Agenda { allocation: Allocation::new(), questions, writes, namer, random: fastrand::Rng::new() }
    }

    /// The next watch for a thread whose registers are free. `strata` are its process's sampled lines,
    /// grouped by how often timed reads found them in cache, or `None` until those reads are done.
    pub fn next_for(&mut self, tid: Tid, strata: Option<&Strata>) -> Option<Watch<Purpose>> {
        if let Some(questions) = self.questions.take_for(tid) {
            let lengths_ns = questions.iter().map(|question| question.watch_ns(self.allocation.reuse_ns()));
            Some(Watch {
                planned_ns: lengths_ns.max()?.min(LONGEST_WATCH_NS as u64),
                words: questions.iter().map(|question| question.word).collect(),
                purpose: Purpose::Sharing(questions),
            })
        } else if let Some((line, words)) = self.writes.take_for(tid) {
            let words = words.into_iter().map(Watchpoint::on_write).collect();
            Some(Watch { purpose: Purpose::Writes(line), words, planned_ns: writes::WATCH_NS })
        } else {
            self.sampled_line(tid, strata?)
        }
    }

    /// A watch on a random half of the words of a line.
    fn sampled_line(&mut self, tid: Tid, strata: &Strata) -> Option<Watch<Purpose>> {
        let (strata_bytes, random) = (strata.bytes(), &mut self.random);
        let stratum = self.allocation.pick_stratum(strata_bytes, random)?;
        let Candidate { address, hits, .. } = strata.pick(stratum, random)?;
        let planned_ns = self.allocation.pick_length_ns(random);
        let all_words = (address..).step_by(WORD_BYTES as usize).take(WORDS_IN_LINE);
        Some(Watch {
            purpose: Purpose::Footprint(WatchedLine::untouched(tid, stratum, hits, strata_bytes, planned_ns)),
            words: random.choose_multiple(all_words.map(Watchpoint::on_access), WATCHED_WORDS),
            planned_ns,
        })
    }

    /// Files what a watch saw, and returns the lines that need no further watch.
    pub fn file(
        &mut self,
        purpose: Purpose,
        seen: &Seen,
        owner: Owner,
        session: &mut Session,
    ) -> Vec<WatchedLine> {
        let tid = owner.thread.tid;
        match purpose {
            Purpose::Footprint(line) => {
                let line = WatchedLine {
                    watched_ns: seen.watched_ns,
                    touches_ns: seen.touches.iter().map(|touch| touch.after_ns).collect(),
                    sample_ns: seen.sample_ns,
                    data: self.name_first_touch(seen, &owner, session),
                    ..line
                };
                self.allocation.note_outcome(&line);
                let Some(first) = seen.touches.first() else { return vec![line] };
                Vec::from_iter(self.questions.ask(
                    line,
                    owner.thread,
                    first.address,
                    owner.peers,
                    &mut self.random,
                ))
            }
            Purpose::Sharing(questions) => self.questions.answer(tid, questions, seen),
            Purpose::Writes(line) => {
                let data = self.name_first_touch(seen, &owner, session);
                self.writes.note_watch(line, tid, seen, data);
                Vec::new()
            }
        }
    }

    fn name_first_touch(&mut self, seen: &Seen, owner: &Owner, session: &mut Session) -> Option<DataKind> {
        let (pid, touch) = (owner.thread.pid, seen.touches.first()?);
        let word = Word { pid, address: touch.address, stack_pointer: touch.stack_pointer };
        self.namer.name(word, session.mappings_with(pid, touch.address)?, owner.resident)
    }
}
