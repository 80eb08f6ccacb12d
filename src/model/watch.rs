//! Holds what hardware watchpoints saw of the target's memory, from which its working set is estimated.
//!
//! A survey first times a few reads of sampled cache lines, and sorts the lines into strata by which reads
//! hit in cache. The watch then sets watchpoints on lines from each stratum, and notes when each is first
//! touched.
//!
//! The field names are the file format: add a field with `#[serde(default)]`, and never rename one.

use super::DataKind;
use super::ids::Tid;
use serde::{Deserialize, Serialize};

/// The size of a cache line on x86-64 and on Arm's Neoverse cores.
pub const LINE_BYTES: u64 = 64;
/// The number of 8-byte words in a cache line. A debug register covers one such word.
pub const WORDS_IN_LINE: usize = 8;
/// The number of a line's words that are watched at once. x86-64 has four debug registers, and arm64 servers
/// have at least as many.
pub const WATCHED_WORDS: usize = 4;
/// The number of times that the survey reads each line, equal to `SURVEY_PASSES` in `bpf/shared/limits.h`.
pub const SURVEY_PASSES: u8 = 12;

/// A group of lines that are about equally likely to be in use, judged by timing a few reads of each.
///
/// Strata only decide where the watchpoints go. A poor grouping widens the confidence interval, and does not
/// bias the estimate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stratum {
    /// The first read found the line in cache.
    Cached,
    /// The first read missed, and nearly all later ones hit. The survey's own reads may have kept the line in
    /// cache.
    Kept,
    /// The first read missed, and several later ones hit.
    OftenCached,
    /// Only one later read hit, and lines nearby were in cache.
    OnceCached,
    /// Only one later read hit, and lines nearby were not in cache.
    Stray,
    /// Every read missed, but lines nearby were in cache.
    NearCached,
    /// Every read missed, and lines nearby were not in cache.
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
    /// How many of the survey's reads found the line in cache.
    pub hits: u8,
    /// The size of each stratum when this line was picked. Together they are the process's resident memory.
    pub strata_bytes: [u64; Stratum::COUNT],
    pub watched_ns: u64,
    /// The time of the first touch of each watched word that was touched, earliest first.
    pub touches_ns: Vec<u64>,
    /// The `time_ns` of the sample that holds the stack of the first touch.
    pub sample_ns: Option<u64>,
    /// What the first word that was touched belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<DataKind>,
    /// Whether the first word touched is shared: another worker touched the same copy of it and, if that
    /// worker is a thread of the same process, did not write it. It is `None` if no other worker was watched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_shared: Option<bool>,
}

impl WatchedLine {
    /// A line that is yet to be watched, for `watched_ns`.
    pub fn untouched(
        tid: Tid,
        stratum: Stratum,
        hits: u8,
        strata_bytes: [u64; Stratum::COUNT],
        watched_ns: u64,
    ) -> WatchedLine {
        let (touches_ns, sample_ns, data, is_shared) = Default::default();
        WatchedLine { tid, stratum, hits, strata_bytes, watched_ns, touches_ns, sample_ns, data, is_shared }
    }

    /// Whether a real watch could have produced these touches. A damaged file may hold anything.
    pub fn is_sound(&self) -> bool {
        self.touches_ns.len() <= WATCHED_WORDS && self.touches_ns.is_sorted()
    }
}

/// What a watch measured beside the lines themselves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WatchMeasurements {
    pub miss_times: MissTimes,
    pub user_code: CodeLines,
    pub kernel_code: CodeLines,
    /// The most threads that were watched at once.
    pub threads: u32,
    /// Resident memory in mappings too large and sparse to list. No watchpoint was put there.
    pub unlisted_bytes: u64,
    /// The time for which the watch was paused, to stay within its limit on overhead.
    pub rested_ns: u64,
    /// The share of the target's CPU time over the whole run that watchpoints added, by slowing string instructions.
    /// The lines' times leave that out, and the requests' times do not.
    #[serde(default)]
    pub slowdown: f32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub written_lines: Vec<WrittenLine>,
}

/// A cache line that two workers were seen to write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WrittenLine {
    pub data: Option<DataKind>,
    /// The share of the target's CPU time that went on instructions which use the line.
    pub time_share: f32,
    pub writers: Vec<Writer>,
    /// Whether the two workers wrote the same word. Writing different words of one line is false sharing.
    pub is_same_word: bool,
}

/// A thread's first write to a line.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Writer {
    pub tid: Tid,
    /// The `time_ns` of the sample that holds the stack of the write.
    pub sample_ns: Option<u64>,
}

/// What a miss to memory adds to a load on this host, at the two extremes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MissTimes {
    /// The time of a miss when each load waits for the one before it.
    pub dependent_ns: f32,
    /// The time of a miss when the loads are in order of address, so that the prefetchers run ahead of them.
    pub streamed_ns: f32,
}

/// The number of cache lines of code in which timer samples landed. Watchpoints see no instruction fetches,
/// so the code's size is estimated from these counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CodeLines {
    /// The lines with at least one sample.
    pub seen: u32,
    /// The lines with exactly one sample.
    pub seen_once: u32,
    /// The lines with exactly two samples.
    pub seen_twice: u32,
}

/// Feedback from the analysis of the data so far, which guides the rest of the experiment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Steering {
    /// The CPU time in which a thread touches its working set, once that is known.
    pub reuse_ns: Option<f64>,
    /// Whether the miss curve is precise enough that watching more lines would add little.
    pub is_precise: bool,
    /// Whether stall counters give the cost of a miss, so that the target need not be disturbed.
    pub has_stalls: bool,
    /// Whether the cache evictions or resctrl allocations so far give the cost of a miss.
    pub has_rounds: bool,
}
