//! Parses the body of a `PERF_RECORD_SAMPLE`, as perf_event_open(2) lays it out. The parser in the
//! `linux_perf_data` crate drops the weight and the data source, which memory profiles need.

use crate::model::{Pid, Tid};
use linux_perf_data::linux_perf_event_reader::{
    BranchSampleFormat, Endianness, RecordParseInfo, SampleFormat,
};

#[derive(Default)]
pub struct PerfSample<'r> {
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
    pub raw: Option<&'r [u8]>,
    pub weight: u32,
    pub data_source: u64,
}

pub struct Count {
    /// The kernel's id for the counter.
    pub id: u64,
    pub total: u64,
}

struct Cursor<'r> {
    rest: &'r [u8],
    big_endian: bool,
}

impl<'r> Cursor<'r> {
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
}

/// Parses a sample, or returns `None` if the record is shorter than its format says. `counts_lost` is
/// whether `read_format` has `PERF_FORMAT_LOST`, which `info` does not keep.
pub fn parse<'r>(body: &'r [u8], info: &RecordParseInfo, counts_lost: bool) -> Option<PerfSample<'r>> {
    let mut cursor = Cursor { rest: body, big_endian: info.endian == Endianness::BigEndian };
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
            cursor.skip(counts_lost.into())?;
            sample.counts.extend((bit(2) == 1).then_some(Count { id, total }));
        }
    }
    sample.chain = (0..cursor.field(has(SampleFormat::CALLCHAIN), 8)?)
        .map(|_| cursor.number(8))
        .collect::<Option<_>>()?;
    if has(SampleFormat::RAW) {
        sample.raw = Some(cursor.number(4).and_then(|size| cursor.bytes(size))?);
    }
    if has(SampleFormat::BRANCH_STACK) {
        let indexed = info.branch_sample_format.contains(BranchSampleFormat::HW_INDEX);
        cursor
            .number(8)
            .and_then(|branches| cursor.skip(branches.checked_mul(3)?.checked_add(indexed.into())?))?;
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
