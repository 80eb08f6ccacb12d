//! Imports `perf.data`, in file or pipe format, compressed or not. It replays the mmap, comm and fork records
//! to learn each process's address space, and symbolises the samples against that.

use super::Builder;
use super::perf_sample::{self, PerfSample};
use crate::decode::{self, Fields};
use crate::host::Machine;
use crate::model::{Access, CpuId, EventId, Frame, FrameKind, Pid, Sample, Tid};
use crate::profiles::Profiles;
use crate::target::{AddressSpace, Binaries, Mapping};
use anyhow::{Context, Result, anyhow};
use linux_perf_data::linux_perf_event_reader::{
    CpuMode, EventRecord, Mmap2FileId, PerfEventType, RawData, RawEventRecord, RecordType, SamplingPolicy,
};
use linux_perf_data::{AttributeDescription, PerfFile, PerfFileReader, PerfFileRecord};
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::panic::{self, AssertUnwindSafe};

/// `PERF_CONTEXT_KERNEL`, the marker in a call chain that says that kernel addresses follow.
const CONTEXT_KERNEL: u64 = -128i64 as u64;
/// `PERF_CONTEXT_MAX`. Any entry of a call chain at or above this value is a marker, and not an address.
const FIRST_CONTEXT: u64 = -4095i64 as u64;
const DAMAGED: &str = "it is damaged or cut short; check it with `perf report`, or copy it again";

/// What the import needs from one `perf_event_attr`.
struct Attribute {
    event: EventId,
    /// The period of a sample that does not carry its own.
    period: u64,
    /// Whether the event is AMD's `ibs_op`, whose raw data holds the IBS registers.
    ibs: bool,
}

/// The state of the recorded machine, as the records so far describe it.
#[derive(Default)]
struct Replay {
    cpu: CpuId,
    attributes: Vec<Attribute>,
    address_spaces: HashMap<Pid, AddressSpace>,
    thread_names: HashMap<Tid, String>,
    binaries: Binaries,
    /// The build id of each recorded binary, by its path.
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
    /// Whether the file was recorded on this host, judged by the host's name.
    same_host: bool,
    /// Whether the running kernel is at the recorded address, so that `/proc/kallsyms` can name kernel
    /// frames.
    same_kernel: bool,
}

fn text(data: &RawData) -> String {
    String::from_utf8_lossy(&data.as_slice()).into()
}

/// Imports the file. The `linux_perf_data` crate panics on some damaged files, so a panic becomes an error.
pub fn read(input: BufReader<File>, profiles: &Profiles, builder: &mut Builder) -> Result<()> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(AssertUnwindSafe(|| replay(input, profiles, builder)));
    panic::set_hook(hook);
    result.unwrap_or(Err(anyhow!(DAMAGED)))
}

fn replay(mut input: BufReader<File>, profiles: &Profiles, builder: &mut Builder) -> Result<()> {
    // The header's size follows the magic number, and is 16 bytes only in the pipe format.
    let is_pipe_format = input
        .fill_buf()?
        .get(8..16)
        .is_some_and(|size| size == 16u64.to_le_bytes() || size == 16u64.to_be_bytes());
    let reader =
        if is_pipe_format { PerfFileReader::parse_pipe(input) } else { PerfFileReader::parse_file(input) };
    let PerfFileReader { mut perf_file, mut record_iter } = reader.map_err(|_| anyhow!(DAMAGED))?;
    let mut replay = Replay::new(&perf_file, profiles, builder);
    while let Some(record) = record_iter.next_record(&mut perf_file).map_err(|_| anyhow!(DAMAGED))? {
        if let PerfFileRecord::EventRecord { attr_index, record } = record {
            replay.record(attr_index, &record, builder)?;
        }
    }
    Ok(())
}

/// Reads `AuthenticAMD,25,17,1`, or the same with dashes and a hexadecimal model.
fn cpu_id(text: &str) -> Option<CpuId> {
    let mut parts = text.split([',', '-']);
    let vendor = parts.next()?.into();
    let family = parts.next()?.parse().ok()?;
    Some(CpuId {
        vendor,
        family,
        model: u32::from_str_radix(parts.next()?, if text.contains('-') { 16 } else { 10 }).ok()?,
    })
}

impl Replay {
    fn new(file: &PerfFile, profiles: &Profiles, builder: &mut Builder) -> Replay {
        let field = |found: Result<Option<&str>, _>| found.ok().flatten().map(String::from);
        let cpu = field(file.cpu_id()).and_then(|text| cpu_id(&text)).unwrap_or_default();
        let host = &mut builder.meta.host;
        let events = profiles.events_for(&cpu);
        host.name = field(file.hostname()).unwrap_or_default();
        host.kernel = field(file.os_release()).unwrap_or_default();
        host.cpu = field(file.cpu_desc()).unwrap_or(host.cpu.clone());
        host.threads = file.nr_cpus().ok().flatten().map(|cpus| cpus.nr_cpus_online);
        host.microarchitecture = (!events.is_generic()).then_some(events.title);
        let same_host = Machine::this().read("proc/sys/kernel/hostname").as_ref() == Some(&host.name);

        let pmus = file.pmu_mappings().ok().flatten();
        let attribute = |(index, described): (usize, &AttributeDescription)| Attribute {
            event: builder.event(&described.name.clone().unwrap_or(format!("event-{index}"))),
            period: if let SamplingPolicy::Period(period) = described.attr.sampling_policy {
                period.get()
            } else {
                1
            },
            ibs: matches!(described.attr.type_, PerfEventType::DynamicPmu(pmu, ..) if pmus.as_ref().and_then(|pmus| pmus.0.get(&pmu)).is_some_and(|name| name == "ibs_op")),
        };
        let attributes = file.event_attributes().iter().enumerate().map(attribute).collect();
        let build_ids =
            file.build_ids().unwrap_or_default().into_values().map(|dso| (dso.path, dso.build_id)).collect();
        Replay { cpu, attributes, build_ids, same_host, ..Replay::default() }
    }

    fn record(&mut self, attribute: usize, record: &RawEventRecord, builder: &mut Builder) -> Result<()> {
        if record.record_type == RecordType::SAMPLE {
            let body = record.data.as_slice();
            let sample = perf_sample::parse(&body, &record.parse_info).context(DAMAGED)?;
            return self.sample(
                attribute,
                &sample,
                CpuMode::from_misc(record.misc) == CpuMode::Kernel,
                builder,
            );
        }
        let mapping = |start: u64, length: u64, offset, executable, shared, path| Mapping {
            inode: None,
            start,
            end: start.saturating_add(length),
            offset,
            executable,
            shared,
            path: text(path),
            binary: None,
        };
        match &record.parse() {
            Ok(EventRecord::Mmap(mmap)) => self.map(
                mmap.pid,
                mapping(mmap.address, mmap.length, mmap.page_offset, mmap.is_executable, false, &mmap.path),
                None,
            ),
            Ok(EventRecord::Mmap2(mmap)) => {
                let id =
                    if let Mmap2FileId::BuildId(id) = &mmap.file_id { Some(id.as_slice()) } else { None };
                self.map(
                    mmap.pid,
                    mapping(
                        mmap.address,
                        mmap.length,
                        mmap.page_offset,
                        mmap.protection & libc::PROT_EXEC as u32 != 0,
                        mmap.flags & libc::MAP_SHARED as u32 != 0,
                        &mmap.path,
                    ),
                    id,
                );
            }
            Ok(EventRecord::Comm(comm)) => {
                self.thread_names.insert(Tid(comm.tid as u32), text(&comm.name));
                if comm.is_execve {
                    self.address_spaces.remove(&Pid(comm.pid as u32));
                }
            }
            Ok(EventRecord::Fork(fork)) => {
                self.thread_names.extend(
                    self.thread_names
                        .get(&Tid(fork.ptid as u32))
                        .map(|name| (Tid(fork.tid as u32), name.clone())),
                );
                let parent =
                    self.address_spaces.get(&Pid(fork.ppid as u32)).filter(|_| fork.pid != fork.ppid);
                self.address_spaces.extend(parent.map(|space| (Pid(fork.pid as u32), space.clone())));
            }
            Ok(EventRecord::Lost(lost)) => {
                let dropped =
                    builder.window.dropped_samples.entry(self.attributes[attribute].event).or_default();
                *dropped = dropped.saturating_add(lost.count);
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds a mapping to a process. A binary on this host supplies symbols only if it is the one that was
    /// recorded: its build id must match, or else the host must be the same.
    fn map(&mut self, pid: i32, mut mapping: Mapping, build_id: Option<&[u8]>) {
        if mapping.path == "[kernel.kallsyms]_text" && self.same_host {
            let local_text_line = format!("{:016x} T _text", mapping.offset);
            let symbols = File::open("/proc/kallsyms").map(BufReader::new);
            self.same_kernel = symbols.is_ok_and(|symbols| {
                symbols.lines().map_while(Result::ok).any(|line| line == local_text_line)
            });
        }
        if mapping.executable && mapping.path.starts_with('/') {
            let recorded_id = build_id.or(self.build_ids.get(mapping.path.as_bytes()).map(Vec::as_slice));
            let binary = self.binaries.open(mapping.path.as_ref(), mapping.module());
            mapping.binary = binary.filter(|binary| match recorded_id.zip(binary.build_id()) {
                Some((recorded_id, local_id)) => recorded_id.starts_with(local_id),
                None => self.same_host && recorded_id.is_none(),
            });
        }
        self.address_spaces.entry(Pid(pid as u32)).or_default().insert(mapping);
    }

    fn sample(
        &mut self,
        attribute: usize,
        sample: &PerfSample,
        mut in_kernel: bool,
        builder: &mut Builder,
    ) -> Result<()> {
        let attribute = &self.attributes[attribute];
        let space = self.address_spaces.entry(sample.pid).or_default();
        let has_chain = sample.chain.iter().any(|&address| address < FIRST_CONTEXT);
        let (mut addresses, mut is_leaf) = (Vec::new(), true);
        for &address in if has_chain { &sample.chain[..] } else { std::slice::from_ref(&sample.ip) } {
            if address >= FIRST_CONTEXT {
                (in_kernel, is_leaf) = (address == CONTEXT_KERNEL, true);
            } else {
                // Each address after a leaf is a return address, so 1 is subtracted to land in the call
                // instruction.
                addresses.push((in_kernel, address.wrapping_sub((!std::mem::take(&mut is_leaf)).into())));
            }
        }
        let mut frames = Vec::new();
        for (in_kernel, address) in addresses.into_iter().rev() {
            match in_kernel {
                true if self.same_kernel => builder.symbols.push_kernel(address, &mut frames),
                true => frames.push(builder.frame(Frame {
                    kind: FrameKind::Kernel,
                    name: None,
                    module: "[kernel]".into(),
                    offset: None,
                })),
                false => builder.symbols.push_user(space, address, &mut frames),
            }
        }
        let &PerfSample { pid, tid, time_ns, cpu, address, weight, data_source, .. } = sample;
        let access = decode::access(
            &Fields { address, weight, data_source, ibs: sample.raw.filter(|_| attribute.ibs) },
            &self.cpu,
        );
        let access = access.map(|access| Access {
            region: access.address.map(|address| builder.regions.intern(space.region(address))),
            ..access
        });
        let name =
            self.thread_names.get(&tid).cloned().unwrap_or_else(|| {
                if pid == Pid(0) { "swapper".into() } else { format!(":{}", tid.0 as i32) }
            });
        let event = attribute.event;
        let period = sample.period.unwrap_or(attribute.period);
        builder.add(
            &name,
            frames,
            Sample { time_ns, pid, tid, cpu, event, period, access, ..Sample::default() },
        )
    }
}
