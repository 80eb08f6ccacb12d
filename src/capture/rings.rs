//! Makes the ring buffers through which BPF sends its records, and reads them as one stream in order of time.
//!
//! A ring has one lock, so each shard (the CPUs of an L3 domain) has a ring of its own. A record can depend on an
//! earlier one from another ring, as a worker's first sample does on its fork.

use super::programs::Programs;
use super::records::{Record, parse};
use crate::host::clock::now_ns;
use anyhow::Result;
use libbpf_rs::libbpf_sys::bpf_map_create_opts;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, RingBuffer, RingBufferBuilder};
use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::time::Duration;

/// The sizes trade locked memory against drops between two reads. The smaller is for a host with over
/// `MAX_LARGE_RINGS` shards, and holds about a second of an L3 domain's samples.
const LARGE_RING_BYTES: u32 = 4 << 20;
const SMALL_RING_BYTES: u32 = 1 << 20;
const MAX_LARGE_RINGS: u32 = 4;
/// The limit makes a read return even if BPF sends records as fast as they are read.
const MAX_RECORDS_FOR_A_RING: usize = 1 << 16;

/// The records that have been read and not yet handed on, each with the time at which it was sent.
#[derive(Default)]
struct Inbox(Vec<(u64, Record)>);

impl Inbox {
    /// Removes the records that were sent before `time_ns`, earliest first.
    fn take_before(&mut self, time_ns: u64) -> Vec<Record> {
        self.0.sort_by_key(|&(sent_ns, _)| sent_ns);
        let count = self.0.partition_point(|&(sent_ns, _)| sent_ns < time_ns);
        self.0.drain(..count).map(|(_, record)| record).collect()
    }
}

pub struct Rings {
    buffers: RingBuffer<'static>,
    maps: Vec<MapHandle>,
    inbox: Rc<RefCell<Inbox>>,
    /// Whether `take` also stops sleeping when standard input is readable.
    pub wakes_on_input: bool,
}

impl Rings {
    pub fn new(programs: &Programs) -> Result<Rings> {
        let shards = programs.load_options.shards;
        let bytes = if shards > MAX_LARGE_RINGS { SMALL_RING_BYTES } else { LARGE_RING_BYTES };
        let options = bpf_map_create_opts { sz: size_of::<bpf_map_create_opts>() as _, ..Default::default() };
        let create = |_| MapHandle::create(MapType::RingBuf, Some("cl_ring"), 0, 0, bytes, &options);
        let maps = (0..shards).map(create).collect::<Result<Vec<_>, _>>()?;
        let inbox = Rc::new(RefCell::new(Inbox::default()));
        let mut builder = RingBufferBuilder::new();
        for (map, shard) in maps.iter().zip(0u32..) {
            let descriptor = map.as_fd().as_raw_fd().to_ne_bytes();
            programs.skeleton.maps.cl_rings.update(&shard.to_ne_bytes(), &descriptor, MapFlags::ANY)?;
            let inbox = Rc::clone(&inbox);
            builder.add(map, move |bytes| {
                if let Some((sent_ns, bytes)) = bytes.split_first_chunk() {
                    inbox
                        .borrow_mut()
                        .0
                        .extend(parse(bytes).map(|record| (u64::from_ne_bytes(*sent_ns), record)));
                }
                0
            })?;
        }
        Ok(Rings { buffers: builder.build()?, maps, inbox, wakes_on_input: false })
    }

    /// Sleeps until an urgent record, a signal or the timeout, and returns what has arrived.
    pub fn take(&mut self, timeout: Duration) -> Vec<Record> {
        let mut poll_fds =
            [self.buffers.epoll_fd(), 0].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        let time = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
        if !timeout.is_zero() && self.inbox.borrow().0.is_empty() {
            // SAFETY: `poll_fds` has two valid entries, and the count passed is one or two.
            unsafe {
                libc::ppoll(
                    poll_fds.as_mut_ptr(),
                    1 + u64::from(self.wakes_on_input),
                    &time,
                    std::ptr::null(),
                )
            };
        }
        // A record that is sent during the reading may follow one in a ring that has been read already, so it waits
        // for the next call.
        let horizon_ns = if self.maps.len() > 1 { now_ns() } else { u64::MAX };
        self.buffers.consume_raw_n(MAX_RECORDS_FOR_A_RING * self.maps.len());
        self.inbox.borrow_mut().take_before(horizon_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Pid;

    #[test]
    fn records_come_in_order_of_time_and_late_ones_wait() {
        let mut inbox =
            Inbox([3, 9, 1, 5].map(|time| (u64::from(time), Record::Exec { pid: Pid(time) })).into());
        let mut times_before = |time_ns| {
            let time = |record| if let Record::Exec { pid } = record { pid.0 } else { 0 };
            inbox.take_before(time_ns).into_iter().map(time).collect::<Vec<_>>()
        };
        assert_eq!([times_before(6), times_before(10)], [vec![1, 3, 5], vec![9]]);
    }
}
