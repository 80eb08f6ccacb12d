//! What hardware watchpoints saw. The field names are the file format: add with `#[serde(default)]`, never rename.

use super::ids::Tid;
use serde::{Deserialize, Serialize};

pub const LINE_BYTES: u64 = 64;
/// A debug register covers one word of 8 bytes.
pub const WORDS_IN_LINE: usize = 8;
/// x86-64 has this many debug registers, and arm64 servers have at least as many.
pub const WATCHED_WORDS: usize = 4;
/// The survey times this many reads of each line, as in `bpf/records.h`.
pub const SURVEY_PASSES: u8 = 12;

/// A group of lines that are about equally likely to be in use, judged by timing a few reads of each.
///
/// Strata only decide where the watchpoints go. A poor guess widens the interval and does not move the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stratum {
    /// The first read found it in cache.
    Cached,
    /// The first read missed, and nearly all later ones hit. The survey's own reads may be what kept it there.
    Kept,
    /// The first read missed, and several later ones hit.
    OftenCached,
    /// Only one later read hit, and lines nearby were in cache.
    OnceCached,
    /// Only one later read hit, and those nearby missed.
    Stray,
    /// Every read missed, but lines nearby were in cache.
    NearCached,
    /// Every read missed, and so did those nearby.
    Cold,
}

impl Stratum {
    pub const COUNT: usize = 7;
    pub const ALL: [Stratum; Stratum::COUNT] = [
        Stratum::Cached,
        Stratum::Kept,
        Stratum::OftenCached,
        Stratum::OnceCached,
        Stratum::Stray,
        Stratum::NearCached,
        Stratum::Cold,
    ];
}

/// One line of memory, watched on one thread. Durations are that thread's CPU time since the watch began.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchedLine {
    pub tid: Tid,
    pub stratum: Stratum,
    /// How many of the survey's reads found it in cache.
    pub hits: u8,
    /// The size of each stratum when this line was picked. Together they are the process's resident memory.
    pub strata_bytes: [u64; Stratum::COUNT],
    pub watched_ns: u64,
    /// The first touch of each watched word that had one, earliest first.
    pub touches_ns: Vec<u64>,
    /// The `time_ns` of the sample that holds the stack of the first touch.
    pub sample_ns: Option<u64>,
}

impl WatchedLine {
    /// Whether it could have come from a watch. A file may hold anything.
    pub fn is_sound(&self) -> bool {
        self.touches_ns.len() <= WATCHED_WORDS && self.touches_ns.is_sorted()
    }
}

/// What a watch measured beside the lines themselves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watching {
    pub miss_times: MissTimes,
    pub user_code: CodeLines,
    pub kernel_code: CodeLines,
    /// The most threads that were watched at once.
    pub threads: u32,
    /// Resident memory in mappings too large and sparse to list. No watchpoint was put there.
    pub unlisted_bytes: u64,
    /// The time for which the watch rested, to stay within its limit on overhead.
    pub rested_ns: u64,
}

/// What a miss to memory adds to a load on this host, at the two extremes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MissTimes {
    /// Each load waits for the one before it.
    pub dependent_ns: f32,
    /// The loads are in order of address, so the prefetchers run ahead of them.
    pub streamed_ns: f32,
}

/// The lines of code in which timer samples landed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CodeLines {
    pub seen: u32,
    pub seen_once: u32,
    pub seen_twice: u32,
}

/// What the analysis so far tells the rest of a watch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Steering {
    /// The CPU time in which a thread touches its working set, once that is known.
    pub reuse_ns: Option<f64>,
    /// More lines would not make the curve much more useful.
    pub is_precise: bool,
    /// Stall counts give the cost of a miss, so the target need not be disturbed.
    pub has_stalls: bool,
    /// The evictions or allocations so far give the cost of a miss.
    pub has_rounds: bool,
}
