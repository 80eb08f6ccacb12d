//! Finds the cache lines that several workers write, and that cost them time.
//!
//! Such lines are too rare for random sampling to find. But a timer's interrupt (a tick) lands just after a
//! slow instruction, and the registers say which address the instruction used. A line at which several
//! workers' ticks point is a suspect, and is then watched for writes on two of them.

use super::busy::Thread;
use super::registers::WORD_BYTES;
use super::thread::Seen;
use crate::capture::programs::types::tick_record;
use crate::model::{DataKind, LINE_BYTES, Tid, WATCHED_WORDS, Writer, WrittenLine};
use crate::proxies::PT_REGS_ORDER;
use crate::target::resident::is_one_copy;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use std::collections::{BTreeMap, HashMap};

/// The CPU time for which each of the two workers is watched. A line that is written less often than that
/// costs too little to matter.
pub const WATCH_NS: u64 = 20_000_000;
/// A line is a suspect only from this many ticks. The count is a judgement: with fewer, chance ticks early in
/// a run would use up the trials.
const MIN_TICKS: u64 = 4;
/// A suspect's ticks must also be this share of all. A line that takes less of the CPU time is not worth
/// changing.
const MIN_TIME_SHARE: f64 = 0.002;
/// The most suspects that are tried in a recording. Most turn out to be only read.
const MAX_TRIALS: usize = 64;
/// The most lines whose ticks are counted, a round figure that bounds memory. Beyond it, those with a single
/// tick are forgotten, so a much smaller table would forget a line before its second tick.
const MAX_LINES: usize = 1 << 14;
/// About this many threads' worth of ticks are reported, however many threads there are. The number is a
/// judgement: more would find suspects sooner, but each reported tick must be decoded.
const THREADS_REPORTED: usize = 4;

/// The address that the instruction before a tick used, unless it was relative to the stack pointer or
/// thread-local.
fn address_used(tick: &tick_record) -> Option<u64> {
    // Decoding that starts in the middle of an instruction nearly always falls into step within a few.
    let last_from = |start: usize| {
        let ip = tick.ip.wrapping_sub((tick.code.len() - start) as u64);
        let last = Decoder::with_ip(64, &tick.code[start..], ip, DecoderOptions::NONE).into_iter().last();
        last.filter(|last: &Instruction| !last.is_invalid())
    };
    let last = (0..tick.code.len() / 2).find_map(last_from)?;
    let operand = (0..last.op_count()).find(|&operand| last.op_kind(operand) == OpKind::Memory)?;
    let value = |register: Register, _, _| match register {
        Register::DS | Register::SS => Some(0),
        _ => tick.registers.get(PT_REGS_ORDER.iter().position(|&known| known == register)?).copied(),
    };
    last.virtual_address(operand, 0, value)
        .filter(|_| ![Mnemonic::Lea, Mnemonic::Nop].contains(&last.mnemonic()))
}

/// The ticks that pointed at one line.
#[derive(Default)]
struct Ticks {
    count: u64,
    /// The ticks that these stand for, since only some are reported.
    weight: u64,
    /// The first two threads that used the line, with the word that each did.
    users: Vec<(Thread, u64)>,
}

/// A suspect that is being watched for writes, or has been.
struct Trial {
    words: Vec<u64>,
    /// The threads that are yet to be watched.
    waiting: Vec<Tid>,
    /// The threads that wrote the line, with the words that each did.
    writers: Vec<(Writer, Vec<u64>)>,
    data: Option<DataKind>,
}

#[derive(Default)]
pub struct Writes {
    /// One tick in this many is reported, or none if it is 0.
    stride: u32,
    /// These two maps are keyed by a line's address.
    ticks: HashMap<u64, Ticks>,
    trials: BTreeMap<u64, Trial>,
}

impl Writes {
    /// Sets and returns the stride of the ticks that BPF is to report, for this many busy threads.
    pub fn choose_stride(&mut self, threads: usize) -> u32 {
        self.stride = if threads < 2 { 0 } else { threads.div_ceil(THREADS_REPORTED) as u32 };
        self.stride
    }

    /// `all_ticks` is the number that have landed in the target, reported or not.
    pub fn note_tick(&mut self, tick: &tick_record, thread: Thread, all_ticks: u64) {
        let Some(address) = address_used(tick) else { return };
        if self.ticks.len() >= MAX_LINES {
            self.ticks.retain(|_, ticks| ticks.count > 1);
        }
        let (line, has_room) = (address / LINE_BYTES * LINE_BYTES, self.ticks.len() < MAX_LINES);
        if !has_room && !self.ticks.contains_key(&line) {
            return;
        }
        let ticks = self.ticks.entry(line).or_default();
        ticks.count += 1;
        ticks.weight += u64::from(self.stride);
        if ticks.users.len() < 2 && ticks.users.iter().all(|(user, _)| user.tid != thread.tid) {
            ticks.users.push((thread, address / WORD_BYTES * WORD_BYTES));
        }
        let [(first, first_word), (second, second_word)] = ticks.users[..] else { return };
        let is_dear = ticks.count >= MIN_TICKS && ticks.weight as f64 >= MIN_TIME_SHARE * all_ticks as f64;
        if !is_dear || self.trials.len() >= MAX_TRIALS || self.trials.contains_key(&line) {
            return;
        }
        if is_one_copy([first.pid, second.pid], line) != Some(true) {
            self.ticks.remove(&line);
            return;
        }
        // The words that were used go first, and the start of the line has any registers that are left.
        let mut words = Vec::new();
        for word in [first_word, second_word]
            .into_iter()
            .chain((line..).step_by(WORD_BYTES as usize).take(WATCHED_WORDS))
        {
            words.extend((words.len() < WATCHED_WORDS && !words.contains(&word)).then_some(word));
        }
        let waiting = vec![first.tid, second.tid];
        self.trials.insert(line, Trial { words, waiting, writers: Vec::new(), data: None });
    }

    /// A line that this thread should be watched for now, with the words to watch.
    pub fn take_for(&mut self, tid: Tid) -> Option<(u64, Vec<u64>)> {
        let (&line, trial) = self.trials.iter_mut().find(|(_, trial)| trial.waiting.contains(&tid))?;
        trial.waiting.retain(|&other| other != tid);
        Some((line, trial.words.clone()))
    }

    /// Takes what a thread's watch of a line saw. `data` is what the first word that it wrote belongs to.
    pub fn note_watch(&mut self, line: u64, tid: Tid, seen: &Seen, data: Option<DataKind>) {
        let Some(trial) = self.trials.get_mut(&line) else { return };
        if !seen.touches.is_empty() {
            let words = seen.touches.iter().map(|touch| touch.address).collect();
            trial.writers.push((Writer { tid, sample_ns: seen.sample_ns }, words));
            trial.data = data;
        } else if seen.was_cut_short {
            trial.waiting.push(tid);
        }
    }

    /// The lines that both of their threads wrote.
    pub fn written_lines(&self, all_ticks: u64) -> Vec<WrittenLine> {
        let written = |(line, trial): (&u64, &Trial)| {
            let [(first, first_words), (second, second_words)] = &trial.writers[..] else { return None };
            Some(WrittenLine {
                data: trial.data.clone(),
                time_share: self.ticks.get(line)?.weight as f32 / all_ticks.max(1) as f32,
                writers: vec![*first, *second],
                is_same_word: first_words.iter().any(|word| second_words.contains(word)),
            })
        };
        self.trials.iter().filter_map(written).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_comes_from_the_instruction_before_the_tick() {
        let after = |instruction: &[u8]| {
            let mut tick = tick_record { ip: 0x5000, ..Default::default() };
            // The code starts with the end of a longer instruction, and goes on with `nop`.
            let code = [&[0x48, 0xb8, 0x0f][..], &vec![0x90; 29 - instruction.len()], instruction].concat();
            tick.code.copy_from_slice(&code);
            (tick.registers[10], tick.registers[11]) = (0x7000, 3);
            address_used(&tick)
        };
        // These are `lock incq 8(%rax,%rcx,8)` and `lock incq 16(%rip)`.
        assert_eq!(after(b"\xf0\x48\xff\x44\xc8\x08"), Some(0x7020));
        assert_eq!(after(b"\xf0\x48\xff\x05\x10\0\0\0"), Some(0x5010));
        // These are `incq (%rsp)`, `incq %fs:(%rax)` and `lea (%rax), %rcx`.
        for unshared in [b"\x48\xff\x04\x24", b"\x64\x48\xff\x00", b"\x90\x48\x8d\x08"] {
            assert_eq!(after(unshared), None);
        }
    }
}
