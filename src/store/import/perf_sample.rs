//! The body of a `PERF_RECORD_SAMPLE`. The reader crate drops the weight and the data source, which we need.

use crate::model::{Pid, Tid};
use linux_perf_data::linux_perf_event_reader::{
    BranchSampleFormat, Endianness, RecordParseInfo, SampleFormat as Has,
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
    /// The call chain, leaf first, with perf's markers of context.
    pub chain: Vec<u64>,
    pub raw: Option<&'r [u8]>,
    pub weight: u32,
    pub data_source: u64,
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

    /// Reads a field, which is zero if the format does not have it.
    fn field(&mut self, present: bool, size: u64) -> Option<u64> {
        self.number(if present { size } else { 0 })
    }

    fn skip(&mut self, words: u64) -> Option<()> {
        self.bytes(words.checked_mul(8)?).map(drop)
    }
}

/// Returns `None` if the record is shorter than its format says.
pub fn parse<'r>(body: &'r [u8], info: &RecordParseInfo) -> Option<PerfSample<'r>> {
    let mut at = Cursor { rest: body, big_endian: info.endian == Endianness::BigEndian };
    let has = |field| info.sample_format.intersects(field);
    at.field(has(Has::IDENTIFIER), 8)?;
    let mut sample = PerfSample {
        ip: at.field(has(Has::IP), 8)?,
        pid: Pid(at.field(has(Has::TID), 4)? as u32),
        tid: Tid(at.field(has(Has::TID), 4)? as u32),
        time_ns: at.field(has(Has::TIME), 8)?,
        address: at.field(has(Has::ADDR), 8)?,
        ..PerfSample::default()
    };
    at.skip(u64::from(has(Has::ID)) + u64::from(has(Has::STREAM_ID)))?;
    sample.cpu = has(Has::CPU).then_some(at.field(has(Has::CPU), 4)? as u32);
    at.field(has(Has::CPU), 4)?;
    sample.period = has(Has::PERIOD).then_some(at.field(has(Has::PERIOD), 8)?);
    if has(Has::READ) {
        let bit = |n: u32| info.read_format.bits() >> n & 1;
        let values = if bit(3) == 1 { at.number(8)? } else { 1 };
        at.skip(values.checked_mul(1 + bit(2) + bit(4))?.checked_add(bit(0) + bit(1))?)?;
    }
    sample.chain = (0..at.field(has(Has::CALLCHAIN), 8)?).map(|_| at.number(8)).collect::<Option<_>>()?;
    if has(Has::RAW) {
        sample.raw = Some(at.number(4).and_then(|size| at.bytes(size))?);
    }
    if has(Has::BRANCH_STACK) {
        let indexed = info.branch_sample_format.contains(BranchSampleFormat::HW_INDEX);
        at.number(8).and_then(|branches| at.skip(branches.checked_mul(3)?.checked_add(indexed.into())?))?;
    }
    if at.field(has(Has::REGS_USER), 8)? != 0 {
        at.skip(info.user_regs_count.into())?;
    }
    if let size @ 1.. = at.field(has(Has::STACK_USER), 8)? {
        at.bytes(size.checked_add(8)?)?;
    }
    sample.weight = at.field(has(Has::WEIGHT | Has::WEIGHT_STRUCT), 8)? as u32;
    sample.data_source = at.field(has(Has::DATA_SRC), 8)?;
    Some(sample)
}
