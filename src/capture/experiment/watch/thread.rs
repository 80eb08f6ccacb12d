//! Watches up to four words at a time on one thread, and decides when each watch is over.
//!
//! A touch is the first access to a watched word. Its time is measured in the thread's CPU time, and
//! corrected for the delay that watching causes.

use super::registers::{Registers, Watchpoint};
use crate::capture::programs::types::touch_record;
use crate::host::clock::now_ns;
use crate::model::{Pid, Tid, WATCHED_WORDS};
use std::io;
use std::os::fd::BorrowedFd;

/// The most wall time by which a watch may outlast its planned length. Without it, a thread that has all but
/// stopped running would never finish its watch.
const MAX_OVERRUN_NS: u64 = 3_000_000_000;
/// Reading a thread's CPU time interrupts it, so the wait is stretched by this factor to make a second
/// reading rare.
const WAIT_MARGIN: f64 = 1.05;
/// The least share of a CPU that a thread is assumed to get, which bounds a wait at about 50 times the CPU
/// time that remains.
const MIN_CPU_SHARE: f64 = 0.02;
/// Each reading moves the average share of a CPU by one part in this many of the difference. The value is a
/// judgement: a smaller one lets one odd watch set the next wait, and a larger one lags a change of load.
const CPU_SHARE_SMOOTHING: f64 = 4.0;
/// The interrupts that one line costs its thread's CPU: to start, read and stop the group of perf events, and
/// to close each watchpoint.
const INTERRUPTS_PER_LINE: u64 = 3 + WATCHED_WORDS as u64;
/// A touch costs its thread the debug trap, and then the interrupt by which the kernel switches the
/// watchpoint off.
const INTERRUPTS_PER_TOUCH: u64 = 2;

/// How a watch delays its thread.
#[derive(Clone, Copy)]
pub struct WatchCost {
    /// The time of one interrupt, outside our BPF program. Moving the registers at a context switch costs
    /// about as much.
    pub interrupt_ns: u64,
    /// The share of the thread's time that is lost because string instructions run slower under a watchpoint.
    pub slowdown: f64,
}

/// A watch that is to be made. `Purpose` is what its caller needs in order to use the result.
pub struct Watch<Purpose> {
    pub purpose: Purpose,
    pub words: Vec<Watchpoint>,
    /// The thread's CPU time for which to watch.
    pub planned_ns: u64,
}

pub struct Touch {
    pub address: u64,
    /// The thread's CPU time from the start of the watch.
    pub after_ns: u64,
    pub stack_pointer: u64,
}

/// What a watch saw, with the times that it would have had if it cost nothing.
pub struct Seen {
    pub watched_ns: u64,
    /// Whether the watch ended before its time, with words that had not been touched.
    pub was_cut_short: bool,
    /// The first touch of each word that was touched, earliest first.
    pub touches: Vec<Touch>,
    /// The `time_ns` of the sample that holds the stack of the first touch.
    pub sample_ns: Option<u64>,
}

/// A watch that is over, and what it cost its thread.
pub struct Finished<Purpose> {
    pub purpose: Purpose,
    pub seen: Seen,
    pub interrupts_ns: u64,
    /// The time in the BPF program that handled the touches.
    pub handler_ns: u64,
}

struct InProgress<Purpose> {
    watch: Watch<Purpose>,
    /// The planned length of the watch until `release`, and then the length that it had.
    watched_ns: u64,
    touches: Vec<touch_record>,
    started_ns: u64,
    /// When to check whether the thread has run for the planned time.
    due_ns: u64,
    switches: u64,
}

impl<Purpose> InProgress<Purpose> {
    fn have_all_fired(&self) -> bool {
        self.touches.len() == self.watch.words.len()
    }
}

pub struct WatchedThread<Purpose> {
    pub pid: Pid,
    registers: Registers,
    /// A moving average of the share of the time for which the thread is on a CPU.
    cpu_share: f64,
    current: Option<InProgress<Purpose>>,
}

impl<Purpose> WatchedThread<Purpose> {
    pub fn open(pid: Pid, tid: Tid) -> io::Result<Self> {
        Ok(WatchedThread { pid, registers: Registers::open(tid)?, cpu_share: 1.0, current: None })
    }

    /// When the watch should next be checked, or `None` if nothing is being watched.
    pub fn due_ns(&self) -> Option<u64> {
        self.current.as_ref().map(|current| current.due_ns)
    }

    pub fn begin(&mut self, mut watch: Watch<Purpose>, program: BorrowedFd) -> io::Result<()> {
        // A word that was listed twice would fire only once, and the watch would never end early.
        watch.words.sort_unstable_by_key(|word| word.address);
        watch.words.dedup_by_key(|word| word.address);
        self.registers.watch(&watch.words, Some(program))?;
        let (started_ns, watched_ns) = (now_ns(), watch.planned_ns);
        let due_ns = started_ns + self.wall_ns(watched_ns);
        self.current =
            Some(InProgress { watch, watched_ns, touches: Vec::new(), started_ns, due_ns, switches: 0 });
        Ok(())
    }

    /// The wall time to wait for the thread to run for `cpu_ns`.
    fn wall_ns(&self, cpu_ns: u64) -> u64 {
        (WAIT_MARGIN * cpu_ns as f64 / self.cpu_share.max(MIN_CPU_SHARE)) as u64
    }

    /// Keeps the first touch of each watched word. A word can fire again in the moment before the kernel
    /// switches its watchpoint off.
    pub fn note_touch(&mut self, touch: touch_record) {
        if let Some(current) = &mut self.current
            && current.watch.words.iter().any(|word| word.address == touch.address)
            && current.touches.iter().all(|earlier| earlier.address != touch.address)
        {
            current.touches.push(touch);
        }
    }

    /// Whether the words have been watched for as long as was planned, or all of the watchpoints have fired.
    pub fn is_done(&mut self) -> bool {
        let Some(current) = &self.current else { return false };
        let (now, planned_ns) = (now_ns(), current.watch.planned_ns);
        if current.have_all_fired() || now < current.due_ns {
            return current.have_all_fired();
        }
        let watched_ns = self.registers.activity().cpu_ns;
        let waited_ns = now - current.started_ns;
        self.cpu_share += (watched_ns as f64 / waited_ns as f64 - self.cpu_share) / CPU_SHARE_SMOOTHING;
        let due_ns = now + self.wall_ns(planned_ns.saturating_sub(watched_ns));
        self.current.iter_mut().for_each(|current| current.due_ns = due_ns);
        watched_ns >= planned_ns || waited_ns > planned_ns + MAX_OVERRUN_NS
    }

    /// Frees the registers. Touches may still be in the ring buffer, so the caller drains it before `finish`.
    pub fn release(&mut self) {
        if let Some(current) = &mut self.current {
            let activity = self.registers.release();
            current.switches = activity.switches;
            // A watch whose words have all fired would have shown nothing more in the rest of its time.
            if !current.have_all_fired() {
                current.watched_ns = current.watched_ns.min(activity.cpu_ns);
            }
        }
    }

    /// `origin_ns` is the recording's start.
    pub fn finish(&mut self, cost: WatchCost, origin_ns: u64) -> Option<Finished<Purpose>> {
        let InProgress { watch, watched_ns, touches, switches, .. } = self.current.take()?;
        let at_full_speed = |ns: u64| (ns as f64 * (1.0 - cost.slowdown)) as u64;
        let times = undisturbed_times(&touches, INTERRUPTS_PER_TOUCH * cost.interrupt_ns);
        let within_watch = touches.iter().zip(times).filter(|&(_, ns)| ns <= watched_ns);
        let undisturbed = |(touch, ns): (&touch_record, u64)| Touch {
            address: touch.address,
            after_ns: at_full_speed(ns),
            stack_pointer: touch.stack_pointer,
        };
        let seen_touches: Vec<Touch> = within_watch.map(undisturbed).collect();
        let sample_ns = touches.first().and_then(|first| first.sample_ns.checked_sub(origin_ns));
        let interrupts = INTERRUPTS_PER_LINE + INTERRUPTS_PER_TOUCH * touches.len() as u64 + switches;
        Some(Finished {
            purpose: watch.purpose,
            seen: Seen {
                watched_ns: at_full_speed(watched_ns),
                was_cut_short: watched_ns < watch.planned_ns,
                sample_ns: sample_ns.filter(|_| !seen_touches.is_empty()),
                touches: seen_touches,
            },
            interrupts_ns: interrupts * cost.interrupt_ns,
            handler_ns: touches.iter().map(|touch| touch.handler_ns).sum(),
        })
    }
}

/// The times that the touches would have had if each had not delayed those after it.
fn undisturbed_times(touches: &[touch_record], trap_ns: u64) -> Vec<u64> {
    let (mut delay_ns, mut latest_ns) = (0, 0);
    let time = |touch: &touch_record| {
        latest_ns = touch.running_ns.saturating_sub(delay_ns).max(latest_ns);
        delay_ns += touch.handler_ns + trap_ns;
        latest_ns
    };
    touches.iter().map(time).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_that_were_touched_together_get_one_time() {
        let touch = |(running_ns, handler_ns)| touch_record { running_ns, handler_ns, ..Default::default() };
        let touches = [(1000, 90), (1095, 10), (1120, 10), (5140, 10)].map(touch);
        assert_eq!(undisturbed_times(&touches, 10), [1000, 1000, 1000, 5000]);
    }
}
