//! Parses the records that BPF sends through its ring buffers. `bpf/shared/records.h` defines their layouts.

use super::programs::types;
use crate::model::Pid;
use std::ffi::CStr;
use std::mem::offset_of;

/// A record made of integers alone, with no implicit padding.
///
/// # Safety
/// Every bit pattern must be a valid value.
pub unsafe trait Plain: Copy {
    /// Copies a record from its bytes. Bytes that are missing at the end read as 0.
    fn from_bytes(bytes: &[u8]) -> Self {
        let mut value = std::mem::MaybeUninit::<Self>::zeroed();
        // SAFETY: the copy stays inside both `bytes` and `value`, and any bytes are a valid `Self`.
        unsafe {
            bytes
                .as_ptr()
                .copy_to_nonoverlapping(value.as_mut_ptr().cast(), bytes.len().min(size_of::<Self>()));
            value.assume_init()
        }
    }

    fn as_bytes(&self) -> &[u8] {
        // SAFETY: there is no padding, so every byte is initialised.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

macro_rules! plain {
    ($($name:ident),*) => {$(
        // SAFETY: `bpf/shared` has only integers and explicit padding.
        unsafe impl Plain for types::$name {}
    )*};
}
plain!(
    sample_head,
    span_record,
    process_record,
    request_record,
    request_key,
    site,
    survey,
    touch_record,
    tick_record,
    slow_record,
    request,
    worker,
    worker_key,
    rule,
    code_space,
    process,
    woke_record,
    turn,
    turn_record,
    proxy_process,
    route_name,
    peer_key,
    peer_waits,
    lua_chunk_record
);

pub struct RawSample {
    pub head: types::sample_head,
    /// The kernel frames and then the user frames, each leaf first.
    pub frames: Vec<u64>,
}

impl RawSample {
    /// Replaces the user frames with one unknown frame. Use it for a stack that was walked with the unwind
    /// tables of code that is no longer mapped there.
    pub fn forget_user_stack(&mut self) {
        self.frames.truncate(self.head.kernel_frames as usize);
        self.frames.push(0);
        self.head.outcome = types::outcome::OUTCOME_UNKNOWN_CODE.0;
        self.head.precise_ip = 0;
        self.head.lua_global = 0;
    }
}

/// A parsed record. `Woke` ends the sleep of a thread that was sampled as it left its CPU. `Span` names the
/// route (class of requests) that a sampled thread served between two probe hits. `Slow` is a request that is
/// among its route's slowest. `LuaChunk` names a unit of Lua source that later samples refer to. `Blocked`
/// and `Lingering` are a worker's stack as it blocks and as it runs for long, and `LongTurn` ends a long
/// stretch in which a worker made no progress for its clients, and which may hold a stall.
///
/// Four kinds come only during a cache experiment: `Request` when a request ends, `Ran` when a target thread
/// is switched onto a CPU, `Touch` when a watchpoint fires, and `Tick` from the timer that surveys which
/// lines are in cache.
pub enum Record {
    Sample(Box<RawSample>),
    Blocked(Box<RawSample>),
    Lingering(Box<RawSample>),
    LongTurn(types::turn_record),
    Woke(types::woke_record),
    LuaChunk { id: u32, name: String },
    Span(types::span_record),
    Fork { pid: Pid, parent: Pid },
    Exec { pid: Pid },
    Exit { pid: Pid, cpu_ns: u64 },
    Request(types::request_record),
    Slow(Box<types::slow_record>),
    Ran { cpu: u32, time_ns: u64 },
    Touch(types::touch_record),
    Tick(Box<types::tick_record>),
}

pub(super) fn parse(bytes: &[u8]) -> Option<Record> {
    use types::record_kind as Kind;
    let process = || types::process_record::from_bytes(bytes);
    let request = || types::request_record::from_bytes(bytes);
    let sample = || {
        let frames = bytes.get(offset_of!(types::sample_record, frames)..)?.chunks_exact(8);
        let frames = frames.map(bytemuck::pod_read_unaligned).collect();
        Some(Box::new(RawSample { head: Plain::from_bytes(bytes), frames }))
    };
    Some(match Kind(u32::from_ne_bytes(*bytes.first_chunk()?)) {
        Kind::RECORD_SAMPLE => Record::Sample(sample()?),
        Kind::RECORD_BLOCKED => Record::Blocked(sample()?),
        Kind::RECORD_LINGERING => Record::Lingering(sample()?),
        Kind::RECORD_LONG_TURN => Record::LongTurn(Plain::from_bytes(bytes)),
        Kind::RECORD_WOKE => Record::Woke(Plain::from_bytes(bytes)),
        Kind::RECORD_LUA_CHUNK => {
            let chunk = types::lua_chunk_record::from_bytes(bytes);
            let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&chunk.name)).ok()?;
            Record::LuaChunk { id: chunk.id, name: name.to_string_lossy().into() }
        }
        Kind::RECORD_SPAN => Record::Span(Plain::from_bytes(bytes)),
        Kind::RECORD_FORK => Record::Fork { pid: Pid(process().pid), parent: Pid(process().parent) },
        Kind::RECORD_EXEC => Record::Exec { pid: Pid(process().pid) },
        Kind::RECORD_EXIT => Record::Exit { pid: Pid(process().pid), cpu_ns: process().cpu_ns },
        Kind::RECORD_REQUEST => Record::Request(request()),
        Kind::RECORD_SLOW => Record::Slow(Box::new(Plain::from_bytes(bytes))),
        Kind::RECORD_SWITCHED_IN => Record::Ran { cpu: request().cpu, time_ns: request().end_ns },
        Kind::RECORD_TOUCH => Record::Touch(Plain::from_bytes(bytes)),
        Kind::RECORD_TICK => Record::Tick(Box::new(Plain::from_bytes(bytes))),
        _ => return None,
    })
}
