//! Watches sampled cache lines of the target's memory with the debug registers of each busy thread, to learn
//! how soon each line is touched. The target is never paused.
//!
//! Most lines are cold, so a survey first times reads of random lines from a timer, and sorts them into
//! strata by how often they were in cache. Most watches then go to the strata that look hot. The watcher
//! rests for as much of the run as keeps its overhead within a limit.

mod agenda;
mod allocation;
mod busy;
mod cohort;
mod naming;
mod pace;
mod registers;
mod sharing;
mod survey;
mod thread;
mod writes;

pub use pace::Allowance;
pub use registers::check_watchpoints;

use crate::capture::programs::{MAX_WATCHED_THREADS, types};
use crate::capture::records::Record;
use crate::capture::session::Session;
use crate::host::chase::miss_times;
use crate::host::clock::{now_ns, thread_cpu_ns};
use crate::model::{Batch, CodeLines, IDLE_PROXY, Pid, Tid, WatchMeasurements};
use agenda::{Agenda, Owner, Purpose};
use anyhow::{Result, ensure};
use busy::{BusyThreads, Thread};
use pace::Pace;
use registers::{refused, string_penalty};
use std::collections::btree_map::{BTreeMap, Entry};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use survey::{Survey, SurveyTimers};
use thread::{Finished, WatchCost, WatchedThread};

/// How often the busy threads are listed while there are none, so that watching starts promptly.
const IDLE_THREAD_SCAN_NS: u64 = 100_000_000;
/// How often the busy threads are listed once there are some. Each listing reads `/proc` for every thread.
const BUSY_THREAD_SCAN_NS: u64 = 2_000_000_000;
/// How often each survey is checked for completion. One takes about a second, so little time is lost between
/// them.
const SURVEY_POLL_NS: u64 = 100_000_000;
/// A watch ends early when all of its watchpoints have fired, which is noticed within this time. A shorter
/// sleep would reuse the registers sooner, and wake us more often.
const LONGEST_SLEEP_NS: u64 = 8_000_000;
/// How long one step sleeps while the watcher rests. The caller can do nothing else meanwhile.
const REST_STEP: Duration = Duration::from_millis(50);
/// Each wake-up counts against a budget, so an ordinary recording rests in longer steps.
const BUDGETED_REST_STEP: Duration = Duration::from_millis(250);
/// A proxy that has done no work this long into the recording is reported as idle. A longer wait would suit
/// slower traffic, and delay the error.
const IDLE_LIMIT_NS: u64 = 3_000_000_000;
/// The estimated cost of a watchpoint's interrupt, as a share of a sampling interrupt's. It is less because
/// it sets no timer and takes no sample.
const WATCHPOINT_INTERRUPT_SHARE: f64 = 1.0 / 3.0;
/// The watcher aims at this share of its overhead limit. Its estimate of its own cost leaves out the cache
/// that its interrupts take, and `cargo xtask validate watch-overhead` finds the true cost about a fifth
/// higher.
const TARGET_SHARE_OF_LIMIT: f64 = 0.7;
/// The survey counts a read as a cache hit if it waits for less than this share of a miss to memory. The
/// threshold has to lie above a hit in L3, and well below a miss.
const CACHE_HIT_SHARE: f32 = 0.35;

/// Runs the surveys and the watches of all busy threads.
pub struct Watcher {
    threads: BTreeMap<Tid, WatchedThread<Purpose>>,
    /// The survey of each busy process.
    surveys: BTreeMap<Pid, Survey>,
    /// The survey's timers, which are closed while the watcher rests or is paused.
    survey_timers: Option<SurveyTimers>,
    busy: BusyThreads,
    agenda: Agenda,
    /// Decides when to rest.
    pace: Pace,
    next_thread_scan_ns: u64,
    next_survey_ns: u64,
    summary: WatchMeasurements,
    random: fastrand::Rng,
}

impl Watcher {
    pub fn new(allowance: Allowance) -> Result<Watcher> {
        let allowance = Allowance { share: TARGET_SHARE_OF_LIMIT * allowance.share, ..allowance };
        Ok(Watcher {
            threads: BTreeMap::new(),
            surveys: BTreeMap::new(),
            survey_timers: None,
            busy: BusyThreads::default(),
            agenda: Agenda::new(),
            pace: Pace::new(allowance, string_penalty()?),
            next_thread_scan_ns: 0,
            next_survey_ns: 0,
            summary: WatchMeasurements { miss_times: miss_times()?, ..WatchMeasurements::default() },
            random: fastrand::Rng::new(),
        })
    }

    pub(super) fn describe(&self) -> WatchMeasurements {
        let written_lines = self.agenda.writes.written_lines(self.pace.ticks());
        let (rested_ns, slowdown) = (self.pace.rested_ns(), self.pace.slowdown_of_requests() as f32);
        WatchMeasurements { rested_ns, slowdown, written_lines, ..self.summary.clone() }
    }

    /// Fits the length of later watches to `reuse_ns`, the CPU time in which a thread touches its working
    /// set.
    pub(super) fn aim_at(&mut self, reuse_ns: f64) {
        self.agenda.allocation.aim_at(reuse_ns);
    }

    /// Watches or rests briefly, and adds the lines whose watches have ended to `batch`.
    pub(super) fn step(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()> {
        let start_ns = now_ns();
        let must_rest =
            self.pace.is_resting() || self.pace.allowance.is_of_budget && !session.try_to_end_burst();
        if must_rest && self.threads.values().all(|thread| thread.due_ns().is_none()) {
            self.survey_timers = None;
            let step = if self.pace.allowance.is_of_budget { BUDGETED_REST_STEP } else { REST_STEP };
            session.wait(step.min(session.window_left()));
            self.pace.rested_for(now_ns() - start_ns);
        } else {
            let (own_ns, cost_ns) = (thread_cpu_ns(), self.pace.target_cost_ns());
            self.watch(session, batch)?;
            let ticks = session.programs.survey_ticks();
            session.charge_interrupts(self.pace.count_ticks(ticks, session.probes.cost.interrupt_ns));
            if self.pace.allowance.is_of_budget {
                let own_ns = (thread_cpu_ns() - own_ns) as f64;
                self.pace.charge_own(own_ns);
                session.note_watch_cost(self.pace.target_cost_ns() - cost_ns, own_ns);
            }
            self.pace.watched_for(now_ns() - start_ns);
        }
        Ok(())
    }

    /// Gives each free thread something to watch, sleeps briefly, and ends the watches that are done.
    fn watch(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()> {
        if self.survey_timers.is_none() {
            let hit_ns = CACHE_HIT_SHARE * self.summary.miss_times.dependent_ns;
            session.programs.cache_hit_ns().store(hit_ns as u32, SeqCst);
            self.survey_timers = Some(SurveyTimers::start(&session.programs)?);
        }
        if now_ns() >= self.next_thread_scan_ns {
            self.follow_busy_threads(session, batch)?;
        }
        if now_ns() >= self.next_survey_ns {
            self.advance_surveys(session)?;
        }
        if !self.pace.is_resting() {
            self.begin_watches(session)?;
        }

        let due_ns = self.threads.values().filter_map(WatchedThread::due_ns).min().unwrap_or(u64::MAX);
        let sleep_ns = due_ns.saturating_sub(now_ns()).min(LONGEST_SLEEP_NS);
        // `wait_for_records` may begin a burst (a period with the request probes attached), whose requests
        // the watchpoints would slow. `receive` never does.
        let wait =
            if self.pace.allowance.is_of_budget { Session::receive } else { Session::wait_for_records };
        self.note_records(wait(session, Duration::from_nanos(sleep_ns)));
        let done = self.threads.iter_mut().filter_map(|(&tid, thread)| thread.is_done().then_some(tid));
        let done: Vec<Tid> = done.collect();
        self.end_watches(session, &done, batch);
        Ok(())
    }

    /// Cuts every watch short and stops the survey, until the next step.
    pub(super) fn pause(&mut self, session: &mut Session, batch: &mut Batch) {
        self.survey_timers = None;
        self.end_watches(session, &self.threads.keys().copied().collect::<Vec<_>>(), batch);
    }

    /// Ends every watch, and adds to `batch` the lines that were still waiting to learn of their sharing.
    pub(super) fn finish(&mut self, session: &mut Session, batch: &mut Batch) {
        self.pause(session, batch);
        batch.watched.extend(self.agenda.questions.abandon(|_| false));
    }

    fn note_records(&mut self, records: Vec<Record>) {
        for record in records {
            match record {
                Record::Touch(touch) => self
                    .threads
                    .get_mut(&Tid(touch.tid))
                    .into_iter()
                    .for_each(|thread| thread.note_touch(touch)),
                Record::Tick(tick) => {
                    let tid = Tid(tick.tid);
                    let Some(thread) = self.threads.get(&tid) else { continue };
                    self.agenda.writes.note_tick(&tick, Thread { pid: thread.pid, tid }, self.pace.ticks());
                }
                _ => {}
            }
        }
    }

    /// Ends these threads' watches, accounts for their cost, and adds the lines that are complete to `batch`.
    fn end_watches(&mut self, session: &mut Session, tids: &[Tid], batch: &mut Batch) {
        if tids.is_empty() {
            return;
        }
        tids.iter().for_each(|tid| self.threads.get_mut(tid).into_iter().for_each(WatchedThread::release));
        self.note_records(session.receive(Duration::ZERO));
        let interrupt_ns = (WATCHPOINT_INTERRUPT_SHARE * session.probes.cost.interrupt_ns) as u64;
        let cost = WatchCost { interrupt_ns, slowdown: self.pace.slowdown() };
        for &tid in tids {
            let Some(watched) = self.threads.get_mut(&tid) else { continue };
            let thread = Thread { pid: watched.pid, tid };
            let finished = watched.finish(cost, session.started_ns).zip(self.surveys.get(&thread.pid));
            let Some((Finished { purpose, seen, interrupts_ns, handler_ns }, survey)) = finished else {
                continue;
            };
            // The session has counted the handler's time already, as sampling.
            session.charge_interrupts(interrupts_ns as f64);
            self.pace.charge_interrupts((interrupts_ns + handler_ns) as f64);
            let others = self.threads.iter().filter(|(other, _)| **other != tid);
            let peers: Vec<_> = others.map(|(&tid, other)| Thread { pid: other.pid, tid }).collect();
            let owner = Owner { thread, resident: &survey.resident, peers: &peers };
            batch.watched.extend(self.agenda.file(purpose, &seen, owner, session));
        }
    }

    /// Starts a watch on each thread that has none, once its process has been surveyed.
    fn begin_watches(&mut self, session: &Session) -> Result<()> {
        let program = session.programs.skeleton.progs.cl_touch.as_fd();
        let mut failures = Vec::new();
        for (&tid, thread) in self.threads.iter_mut().filter(|(_, thread)| thread.due_ns().is_none()) {
            let strata = self.surveys.get(&thread.pid).and_then(|survey| survey.strata.as_ref());
            let Some(watch) = self.agenda.next_for(tid, strata) else { continue };
            failures.extend(thread.begin(watch, program).err().map(|error| (tid, error)));
        }
        // A thread that has exited or lost its registers is left out until the busy threads are next listed.
        for (tid, error) in failures {
            self.threads.remove(&tid);
            let has_exited = error.raw_os_error() == Some(libc::ESRCH);
            ensure!(has_exited || !self.threads.is_empty(), refused(&error));
        }
        Ok(())
    }

    /// Lists the busy threads, and opens or closes registers and surveys to match.
    fn follow_busy_threads(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()> {
        let mut busy = self.busy.since_last_call(&session.serving_processes(), &session.serving_threads);
        busy.truncate(MAX_WATCHED_THREADS as usize);
        self.next_thread_scan_ns =
            now_ns() + if busy.is_empty() { IDLE_THREAD_SCAN_NS } else { BUSY_THREAD_SCAN_NS };
        let has_worked = self.summary.threads > 0 || session.has_served() || session.probes.proxy.is_none();
        let may_wait = !session.is_experiment() || session.elapsed_ns() < IDLE_LIMIT_NS;
        ensure!(has_worked || !busy.is_empty() || may_wait, IDLE_PROXY);
        let Some(busiest) = busy.first() else { return Ok(()) };
        let _ = session.programs.code_pid().compare_exchange(0, busiest.pid.0, SeqCst, SeqCst);

        let is_still_busy = |tid: Tid| busy.iter().any(|thread| thread.tid == tid);
        let idle: Vec<Tid> = self.threads.keys().copied().filter(|&tid| !is_still_busy(tid)).collect();
        self.end_watches(session, &idle, batch);
        self.threads.retain(|&tid, _| is_still_busy(tid));
        batch.watched.extend(self.agenda.questions.abandon(is_still_busy));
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
        session.programs.tick_stride().store(self.agenda.writes.choose_stride(self.threads.len()), SeqCst);
        self.summary.threads = self.summary.threads.max(self.threads.len() as u32);
        Ok(())
    }

    /// Restarts each survey that has finished, and updates the counts of the lines of code that its timer
    /// hit.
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
