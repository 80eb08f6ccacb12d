//! Watches sampled lines of the target's memory with the debug registers of each busy thread. It pauses nothing.

mod allocation;
mod busy;
mod cohort;
mod pace;
mod registers;
mod survey;
mod thread;

pub use registers::check_watchpoints;

use crate::capture::programs::{MOST_WATCHED_THREADS, types};
use crate::capture::records::Record;
use crate::capture::session::Session;
use crate::host::chase::miss_times;
use crate::host::clock::now_ns;
use crate::model::{Batch, CodeLines, IDLE_PROXY, Pid, Tid, WatchedLine, Watching};
use allocation::Allocation;
use anyhow::{Result, ensure};
use busy::{BusyThreads, Thread};
use cohort::Candidate;
use pace::Pace;
use registers::{refused, string_penalty};
use std::collections::btree_map::{BTreeMap, Entry};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use survey::{Survey, Ticks};
use thread::{Finished, WatchCost, WatchedThread};

/// How often the busy threads are listed, while there are none and once there are some.
const FIRST_LOOKS_NS: u64 = 100_000_000;
const LATER_LOOKS_NS: u64 = 2_000_000_000;
const SURVEY_POLL_NS: u64 = 100_000_000;
/// A watch can end early, when all of its words have fired. This is how soon that is noticed.
const LONGEST_SLEEP_NS: u64 = 8_000_000;
const REST: Duration = Duration::from_millis(50);
const IDLE_LIMIT_NS: u64 = 3_000_000_000;
/// A watchpoint's interrupt sets no timer and takes no sample, so it costs this share of one that does.
const BRIEF_INTERRUPT: f64 = 1.0 / 3.0;
/// The watch aims at this share of its limit. Its account of its own cost leaves out the cache that its interrupts take,
/// and `cargo xtask validate watch-overhead` finds the true cost about a fifth higher.
const AIM: f64 = 0.7;
/// A read that waits for less than this share of a miss came from a cache.
const CACHE_HIT_SHARE: f32 = 0.35;

pub struct Watcher {
    threads: BTreeMap<Tid, WatchedThread>,
    /// The survey of each busy process.
    surveys: BTreeMap<Pid, Survey>,
    /// The survey's timers, which are closed while the watch is paused.
    ticks: Option<Ticks>,
    busy: BusyThreads,
    allocation: Allocation,
    pace: Pace,
    next_look_ns: u64,
    next_survey_ns: u64,
    summary: Watching,
    random: fastrand::Rng,
}

impl Watcher {
    /// `limit` is the most that it may add to the target's CPU time, as a share of that.
    pub fn new(limit: f64) -> Result<Watcher> {
        Ok(Watcher {
            threads: BTreeMap::new(),
            surveys: BTreeMap::new(),
            ticks: None,
            busy: BusyThreads::default(),
            allocation: Allocation::new(),
            pace: Pace::new(AIM * limit, string_penalty()?),
            next_look_ns: 0,
            next_survey_ns: 0,
            summary: Watching { miss_times: miss_times()?, ..Watching::default() },
            random: fastrand::Rng::new(),
        })
    }

    pub(super) fn describe(&self) -> Watching {
        Watching { rested_ns: self.pace.rested_ns(), ..self.summary.clone() }
    }

    /// Fits the length of later watches to the time in which a thread touches its working set.
    pub(super) fn aim_at(&mut self, reuse_ns: f64) {
        self.allocation.aim_at(reuse_ns);
    }

    /// Watches or rests for a moment, and adds the lines that are done.
    pub(super) fn step(&mut self, session: &mut Session, found: &mut Batch) -> Result<()> {
        let start_ns = now_ns();
        if self.pace.is_resting() && self.threads.values().all(|thread| thread.due_ns().is_none()) {
            self.ticks = None;
            session.wait(REST);
            self.pace.rested_for(now_ns() - start_ns);
        } else {
            self.watch(session, found)?;
            let ticks = session.programs.survey_ticks();
            session.charge(self.pace.count_ticks(ticks, session.probes.cost.interrupt_ns));
            self.pace.watched_for(now_ns() - start_ns);
        }
        Ok(())
    }

    /// Gives each free thread a line, and sleeps until one is due.
    fn watch(&mut self, session: &mut Session, found: &mut Batch) -> Result<()> {
        if self.ticks.is_none() {
            let hit_ns = CACHE_HIT_SHARE * self.summary.miss_times.dependent_ns;
            session.programs.cache_hit_ns().store(hit_ns as u32, SeqCst);
            self.ticks = Some(Ticks::start(&session.programs)?);
        }
        if now_ns() >= self.next_look_ns {
            self.follow_busy_threads(session)?;
        }
        if now_ns() >= self.next_survey_ns {
            self.advance_surveys(session)?;
        }
        if !self.pace.is_resting() {
            self.begin_lines(session)?;
        }

        let due_ns = self.threads.values().filter_map(WatchedThread::due_ns).min().unwrap_or(u64::MAX);
        let sleep_ns = due_ns.saturating_sub(now_ns()).min(LONGEST_SLEEP_NS);
        self.note_touches(session.wait_for_records(Duration::from_nanos(sleep_ns)));
        let done = self.threads.iter_mut().filter_map(|(&tid, thread)| thread.is_done().then_some(tid));
        let done: Vec<Tid> = done.collect();
        self.end_lines(session, &done, found);
        Ok(())
    }

    /// Cuts every watch short and stops the survey, until the next step.
    pub(super) fn pause(&mut self, session: &mut Session, found: &mut Batch) {
        self.ticks = None;
        self.end_lines(session, &self.threads.keys().copied().collect::<Vec<_>>(), found);
    }

    fn note_touches(&mut self, records: Vec<Record>) {
        for record in records {
            if let Record::Touch(touch) = record
                && let Some(thread) = self.threads.get_mut(&Tid(touch.tid))
            {
                thread.note(touch);
            }
        }
    }

    fn end_lines(&mut self, session: &mut Session, tids: &[Tid], found: &mut Batch) {
        if tids.is_empty() {
            return;
        }
        tids.iter().for_each(|tid| self.threads.get_mut(tid).into_iter().for_each(WatchedThread::release));
        self.note_touches(session.receive(Duration::ZERO));
        let interrupt_ns = (BRIEF_INTERRUPT * session.probes.cost.interrupt_ns) as u64;
        let cost = WatchCost { interrupt_ns, slowdown: self.pace.slowdown() };
        for tid in tids {
            let finished = self.threads.get_mut(tid).and_then(|thread| thread.take(cost, session.started_ns));
            let Some(Finished { line, interrupts_ns, handler_ns }) = finished else { continue };
            // The session has counted the handler's time already, as sampling.
            session.charge(interrupts_ns as f64);
            self.pace.charge_interrupts((interrupts_ns + handler_ns) as f64);
            self.allocation.learn(&line);
            found.watched.push(line);
        }
    }

    fn begin_lines(&mut self, session: &Session) -> Result<()> {
        let program = session.programs.skeleton.progs.cl_touch.as_fd();
        let mut failures = Vec::new();
        for (&tid, thread) in self.threads.iter_mut().filter(|(_, thread)| thread.due_ns().is_none()) {
            let Some(strata) = self.surveys.get(&thread.pid).and_then(|survey| survey.strata.as_ref()) else {
                continue;
            };
            let (strata_bytes, random) = (strata.bytes(), &mut self.random);
            let Some(stratum) = self.allocation.stratum(strata_bytes, random) else { continue };
            let Some(Candidate { address, hits, .. }) = strata.pick(stratum, random) else { continue };
            let watched_ns = self.allocation.length_ns(random);
            let touches_ns = Vec::new();
            let line =
                WatchedLine { tid, stratum, hits, strata_bytes, watched_ns, touches_ns, sample_ns: None };
            failures.extend(thread.begin(address, line, program, random).err().map(|error| (tid, error)));
        }
        // A thread that has exited or lost its registers is left out until the next look.
        for (tid, error) in failures {
            self.threads.remove(&tid);
            let has_exited = error.raw_os_error() == Some(libc::ESRCH);
            ensure!(has_exited || !self.threads.is_empty(), refused(&error));
        }
        Ok(())
    }

    fn follow_busy_threads(&mut self, session: &Session) -> Result<()> {
        let mut busy = self.busy.since_last_look(&session.serving_processes(), &session.serving_threads);
        busy.truncate(MOST_WATCHED_THREADS as usize);
        self.next_look_ns = now_ns() + if busy.is_empty() { FIRST_LOOKS_NS } else { LATER_LOOKS_NS };
        let has_worked = self.summary.threads > 0 || session.has_served() || session.probes.proxy.is_none();
        ensure!(has_worked || !busy.is_empty() || session.elapsed_ns() < IDLE_LIMIT_NS, IDLE_PROXY);
        let Some(busiest) = busy.first() else { return Ok(()) };
        let _ = session.programs.code_pid().compare_exchange(0, busiest.pid.0, SeqCst, SeqCst);

        self.threads.retain(|tid, _| busy.iter().any(|thread| thread.tid == *tid));
        let is_busy = |pid: &Pid| busy.iter().any(|thread| thread.pid == *pid);
        self.surveys
            .iter()
            .filter(|(pid, _)| !is_busy(pid))
            .for_each(|(_, survey)| survey.end(&session.programs));
        self.surveys.retain(|pid, _| is_busy(pid));
        for Thread { pid, tid } in busy {
            if let Entry::Vacant(entry) = self.threads.entry(tid) {
                match WatchedThread::open(pid, tid) {
                    Ok(thread) => entry.insert(thread),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                    Err(error) => return Err(refused(&error).into()),
                };
            }
            if !self.surveys.contains_key(&pid) {
                let slot = (0..).find(|slot| self.surveys.values().all(|survey| survey.slot != *slot));
                self.surveys.insert(pid, Survey::new(pid, slot.unwrap_or_default()));
            }
        }
        self.summary.threads = self.summary.threads.max(self.threads.len() as u32);
        Ok(())
    }

    fn advance_surveys(&mut self, session: &Session) -> Result<()> {
        self.next_survey_ns = now_ns() + SURVEY_POLL_NS;
        let processes = self.surveys.len();
        for survey in self.surveys.values_mut() {
            survey.advance(&session.programs, processes, &mut self.random)?;
            self.summary.unlisted_bytes = self.summary.unlisted_bytes.max(survey.resident.unlisted_bytes);
        }
        let counts = |lines: types::code_lines| CodeLines {
            seen: lines.at_least_once,
            seen_once: lines.at_least_once.saturating_sub(lines.at_least_twice),
            seen_twice: lines.at_least_twice.saturating_sub(lines.at_least_thrice),
        };
        [self.summary.user_code, self.summary.kernel_code] = session.programs.code_lines().map(counts);
        Ok(())
    }
}
