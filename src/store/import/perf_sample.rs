//! Parses the body of a `PERF_RECORD_SAMPLE`, as perf_event_open(2) lays it out, and the record that may
//! complete its call chain. The parser in the `linux_perf_data` crate drops the weight and the data source,
//! which memory profiles need.

use crate::model::{Pid, Tid};
use linux_perf_data::linux_perf_event_reader::{
    BranchSampleFormat, Endianness, RecordParseInfo, SampleFormat,
};

/// `PERF_CONTEXT_USER_DEFERRED`, the marker that ends a call chain whose user part comes in a later record.
const CONTEXT_USER_DEFERRED: u64 = -640i64 as u64;

#[derive(Default)]
pub struct PerfSample {
    pub ip: u64,
    pub pid: Pid,
    pub tid: Tid,
    pub time_ns: u64,
    pub address: u64,
    pub cpu: Option<u32>,
    pub period: Option<u64>,
    /// The running totals of a group's counters, where the group's leader samples for all of them.
    pub counts: Vec<Count>,
    /// Whether the sample holds a copy of the stack, as with `--call-graph dwarf`.
    pub has_stack_copy: bool,
    /// The call chain, leaf first, with its `PERF_CONTEXT_*` markers.
    pub chain: Vec<u64>,
    /// The cookie of the `DeferredChain` that holds the rest of the call chain, if there is to be one.
    pub cookie: Option<u64>,
    pub raw: Option<Vec<u8>>,
    pub weight: u32,
    pub data_source: u64,
}

pub struct Count {
    /// The kernel's id for the counter.
    pub id: u64,
    pub total: u64,
}

/// The user part of a call chain, which the kernel can put off until the thread returns to user space.
pub struct DeferredChain {
    /// The kernel's id for one stay of one thread in the kernel. Each sample of that stay has it too.
    pub cookie: u64,
    /// The addresses, leaf first.
    pub chain: Vec<u64>,
}

/// The parts of a sample's layout that the `linux_perf_data` crate does not know of.
#[derive(Clone, Copy, Default)]
pub struct NewerFields {
    /// Whether each running total is followed by a count of lost samples, as it is from Linux 6.0.
    lost_counts: bool,
    /// Whether the branch stack is followed by a word of counters for each branch.
    branch_counters: bool,
}

impl NewerFields {
    /// Reads them from the bytes of a little-endian `perf_event_attr`.
    pub fn of(attribute: &[u8]) -> NewerFields {
        const READ_FORMAT_OFFSET: usize = 32;
        const FORMAT_LOST: u64 = 1 << 4;
        const BRANCH_SAMPLE_TYPE_OFFSET: usize = 72;
        const BRANCH_COUNTERS: u64 = 1 << 19;
        let has = |offset: usize, flag: u64| {
            let word = attribute.get(offset..).and_then(<[u8]>::first_chunk);
            word.is_some_and(|word| u64::from_le_bytes(*word) & flag != 0)
        };
        NewerFields {
            lost_counts: has(READ_FORMAT_OFFSET, FORMAT_LOST),
            branch_counters: has(BRANCH_SAMPLE_TYPE_OFFSET, BRANCH_COUNTERS),
        }
    }
}

struct Cursor<'r> {
    rest: &'r [u8],
    big_endian: bool,
}

impl<'r> Cursor<'r> {
    fn new(body: &'r [u8], info: &RecordParseInfo) -> Self {
        Cursor { rest: body, big_endian: info.endian == Endianness::BigEndian }
    }

    fn bytes(&mut self, count: u64) -> Option<&'r [u8]> {
        self.rest.split_off(..usize::try_from(count).ok()?)
    }

    fn number(&mut self, size: u64) -> Option<u64> {
        let (bytes, push) = (self.bytes(size)?.iter(), |value: u64, &byte: &u8| value << 8 | u64::from(byte));
        Some(if self.big_endian { bytes.fold(0, push) } else { bytes.rev().fold(0, push) })
    }

    /// Reads a field of `size` bytes. If the field is not present, this reads nothing and returns zero.
    fn field(&mut self, present: bool, size: u64) -> Option<u64> {
        self.number(if present { size } else { 0 })
    }

    /// Skips this many 64-bit words.
    fn skip(&mut self, words: u64) -> Option<()> {
        self.bytes(words.checked_mul(8)?).map(drop)
    }

    /// Reads a call chain: its length, and then that many addresses.
    fn chain(&mut self) -> Option<Vec<u64>> {
        (0..self.number(8)?).map(|_| self.number(8)).collect()
    }
}

/// Parses a `PERF_RECORD_CALLCHAIN_DEFERRED`, or returns `None` if it is cut short.
pub fn parse_deferred(body: &[u8], info: &RecordParseInfo) -> Option<DeferredChain> {
    let mut cursor = Cursor::new(body, info);
    Some(DeferredChain { cookie: cursor.number(8)?, chain: cursor.chain()? })
}

/// Parses a sample, or returns `None` if the record is shorter than its format says.
pub fn parse(body: &[u8], info: &RecordParseInfo, newer: NewerFields) -> Option<PerfSample> {
    let mut cursor = Cursor::new(body, info);
    let has = |field| info.sample_format.intersects(field);
    cursor.field(has(SampleFormat::IDENTIFIER), 8)?;
    let mut sample = PerfSample {
        ip: cursor.field(has(SampleFormat::IP), 8)?,
        pid: Pid(cursor.field(has(SampleFormat::TID), 4)? as u32),
        tid: Tid(cursor.field(has(SampleFormat::TID), 4)? as u32),
        time_ns: cursor.field(has(SampleFormat::TIME), 8)?,
        address: cursor.field(has(SampleFormat::ADDR), 8)?,
        ..PerfSample::default()
    };
    cursor.skip(u64::from(has(SampleFormat::ID)) + u64::from(has(SampleFormat::STREAM_ID)))?;
    sample.cpu = has(SampleFormat::CPU).then_some(cursor.field(has(SampleFormat::CPU), 4)? as u32);
    cursor.field(has(SampleFormat::CPU), 4)?;
    sample.period = has(SampleFormat::PERIOD).then_some(cursor.field(has(SampleFormat::PERIOD), 8)?);
    if has(SampleFormat::READ) {
        // Bits 0 to 3 of `read_format` are TOTAL_TIME_ENABLED, TOTAL_TIME_RUNNING, ID and GROUP.
        let bit = |n: u32| info.read_format.bits() >> n & 1;
        let (is_group, times) = (bit(3) == 1, bit(0) + bit(1));
        let members = if is_group { cursor.number(8)? } else { 1 };
        // The times come before a group's totals, and after a lone counter's.
        cursor.skip(if is_group { times } else { 0 })?;
        for _ in 0..members {
            let total = cursor.number(8)?;
            cursor.skip(if is_group { 0 } else { times })?;
            let id = cursor.field(bit(2) == 1, 8)?;
            cursor.skip(newer.lost_counts.into())?;
            sample.counts.extend((bit(2) == 1).then_some(Count { id, total }));
        }
    }
    if has(SampleFormat::CALLCHAIN) {
        sample.chain = cursor.chain()?;
    }
    if let [.., CONTEXT_USER_DEFERRED, _] = sample.chain[..] {
        sample.cookie = sample.chain.pop();
    }
    if has(SampleFormat::RAW) {
        sample.raw = Some(cursor.number(4).and_then(|size| cursor.bytes(size))?.to_vec());
    }
    if has(SampleFormat::BRANCH_STACK) {
        let indexed = info.branch_sample_format.contains(BranchSampleFormat::HW_INDEX);
        let (branches, words_each) = (cursor.number(8)?, 3 + u64::from(newer.branch_counters));
        cursor.skip(branches.checked_mul(words_each)?.checked_add(indexed.into())?)?;
    }
    if cursor.field(has(SampleFormat::REGS_USER), 8)? != 0 {
        cursor.skip(info.user_regs_count.into())?;
    }
    if let size @ 1.. = cursor.field(has(SampleFormat::STACK_USER), 8)? {
        cursor.bytes(size.checked_add(8)?)?;
        sample.has_stack_copy = true;
    }
    sample.weight = cursor.field(has(SampleFormat::WEIGHT | SampleFormat::WEIGHT_STRUCT), 8)? as u32;
    sample.data_source = cursor.field(has(SampleFormat::DATA_SRC), 8)?;
    Some(sample)
}
