//! Imports `perf.data`, in file or pipe format, compressed or not. It replays the mmap, comm and fork records
//! to learn each process's address space, and symbolises the samples against that.

use super::Builder;
use super::perf_sample::{self, Count, NewerFields, PerfSample};
use crate::decode::{self, Fields};
use crate::host::Machine;
use crate::model::{Access, CpuId, EventId, Frame, FrameKind, Pid, Sample, Tid};
use crate::profiles::Profiles;
use crate::target::{AddressSpace, Binaries, Mapping};
use anyhow::{Context, Result, anyhow};
use linux_perf_data::linux_perf_event_reader::{
    AttrFlags, CpuMode, EventRecord, Mmap2FileId, PerfEventType, RawData, RawEventRecord, RecordType,
    SamplingPolicy,
};
use linux_perf_data::{AttributeDescription, PerfFile, PerfFileReader, PerfFileRecord};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::panic::{self, AssertUnwindSafe};

/// `PERF_CONTEXT_KERNEL`, the marker in a call chain that says that kernel addresses follow.
const CONTEXT_KERNEL: u64 = -128i64 as u64;
/// `PERF_CONTEXT_MAX`. Any entry of a call chain at or above this value is a marker, and not an address.
const FIRST_CONTEXT: u64 = -4095i64 as u64;
/// `PERF_RECORD_CALLCHAIN_DEFERRED`, from Linux 6.19.
const CALLCHAIN_DEFERRED: RecordType = RecordType(22);
const DAMAGED: &str = "it is damaged or cut short; check it with `perf report`, or copy it again";

const CALLERS_LEFT_OUT: &str = "the callers in user code are left out, because `--call-graph dwarf` stores them \
    as copies of the stack; to keep them, import the text that `perf script` prints";

/// What the import needs from one `perf_event_attr`.
struct Attribute {
    event: EventId,
    /// The period of a sample that does not carry its own.
    period: u64,
    /// Whether the event is AMD's `ibs_op`, whose raw data holds the IBS registers.
    ibs: bool,
    /// The kernel's ids for the event's counters, one for each CPU or thread.
    ids: Vec<u64>,
    /// Whether child threads inherit the event. Each then has a running total of its own under the same id.
    is_inherited: bool,
}

/// A parsed sample, with what its record's header and the earlier records say about it.
struct Taken {
    sample: PerfSample,
    /// The index of its `Attribute`.
    attribute: usize,
    in_kernel: bool,
    /// The events that it stands for, each with its period.
    periods: Vec<(EventId, u64)>,
}

/// The state of the recorded machine, as the records so far describe it.
#[derive(Default)]
struct Replay {
    cpu: CpuId,
    attributes: Vec<Attribute>,
    /// The last running total of each counter that samples carry, by its id and, if it is inherited, its
    /// thread.
    totals: HashMap<(u64, Option<Tid>), u64>,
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
    newer_fields: NewerFields,
    /// The samples that wait for the user part of their call chain, by its cookie.
    waiting: BTreeMap<u64, Vec<Taken>>,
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
    let newer_fields =
        NewerFields::of(first_attribute(input.fill_buf()?, is_pipe_format).unwrap_or_default());
    let reader =
        if is_pipe_format { PerfFileReader::parse_pipe(input) } else { PerfFileReader::parse_file(input) };
    let PerfFileReader { mut perf_file, mut record_iter } = reader.map_err(|_| anyhow!(DAMAGED))?;
    let mut replay = Replay { newer_fields, ..Replay::new(&perf_file, profiles, builder) };
    while let Some(record) = record_iter.next_record(&mut perf_file).map_err(|_| anyhow!(DAMAGED))? {
        if let PerfFileRecord::EventRecord { attr_index, record } = record {
            replay.record(attr_index, &record, builder)?;
        }
    }
    // A sample whose user part was lost keeps the part that it has.
    let unfinished = std::mem::take(&mut replay.waiting);
    unfinished.into_values().flatten().try_for_each(|taken| replay.add(taken, builder))
}

/// The bytes of `head`, which is the start of the file, from the first event's `perf_event_attr` on.
fn first_attribute(head: &[u8], is_pipe_format: bool) -> Option<&[u8]> {
    // At byte 24 a pipe has the first attribute itself, and a file has its offset.
    let rest = head.get(24..)?;
    if is_pipe_format {
        Some(rest)
    } else {
        head.get(usize::try_from(u64::from_le_bytes(*rest.first_chunk()?)).ok()?..)
    }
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
            ids: described.event_ids.clone(),
            is_inherited: described.attr.flags.contains(AttrFlags::INHERIT),
            ibs: matches!(described.attr.type_, PerfEventType::DynamicPmu(pmu, ..) if pmus.as_ref().and_then(|pmus| pmus.0.get(&pmu)).is_some_and(|name| name == "ibs_op")),
        };
        let attributes = file.event_attributes().iter().enumerate().map(attribute).collect();
        let build_ids =
            file.build_ids().unwrap_or_default().into_values().map(|dso| (dso.path, dso.build_id)).collect();
        Replay { cpu, attributes, build_ids, same_host, ..Replay::default() }
    }

    fn record(&mut self, attribute: usize, record: &RawEventRecord, builder: &mut Builder) -> Result<()> {
        if record.record_type == RecordType::SAMPLE {
            return self.take_sample(attribute, record, builder);
        }
        if record.record_type == CALLCHAIN_DEFERRED {
            return self.complete_samples(record, builder);
        }
        let mapping = |start: u64, length: u64, offset, executable, shared, path| Mapping {
            inode: None,
            start,
            end: start.saturating_add(length),
            offset,
            executable,
            writable: false,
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

    /// The events that a sample stands for, each with its period. As in perf, a sample that carries running
    /// totals stands for each counter that has risen since the last one.
    fn periods(&mut self, attribute: usize, sample: &PerfSample) -> Vec<(EventId, u64)> {
        let own = &self.attributes[attribute];
        if sample.counts.is_empty() {
            return vec![(own.event, sample.period.unwrap_or(own.period))];
        }
        let rise = |&Count { id, total }: &Count| {
            let member = self.attributes.iter().find(|member| member.ids.contains(&id))?;
            let before = self.totals.insert((id, member.is_inherited.then_some(sample.tid)), total);
            Some((member.event, total.checked_sub(before.unwrap_or(0)).filter(|&rise| rise > 0)?))
        };
        sample.counts.iter().filter_map(rise).collect()
    }

    /// Adds a sample to the recording, or holds it back if the rest of its call chain is yet to come.
    fn take_sample(
        &mut self,
        attribute: usize,
        record: &RawEventRecord,
        builder: &mut Builder,
    ) -> Result<()> {
        let sample = perf_sample::parse(&record.data.as_slice(), &record.parse_info, self.newer_fields)
            .context(DAMAGED)?;
        let in_kernel = CpuMode::from_misc(record.misc) == CpuMode::Kernel;
        let taken = Taken { periods: self.periods(attribute, &sample), sample, attribute, in_kernel };
        let Some(cookie) = taken.sample.cookie else { return self.add(taken, builder) };
        self.waiting.entry(cookie).or_default().push(taken);
        Ok(())
    }

    /// Gives a deferred call chain to the samples that wait for it, and adds them to the recording.
    fn complete_samples(&mut self, record: &RawEventRecord, builder: &mut Builder) -> Result<()> {
        let deferred =
            perf_sample::parse_deferred(&record.data.as_slice(), &record.parse_info).context(DAMAGED)?;
        for mut taken in self.waiting.remove(&deferred.cookie).unwrap_or_default() {
            taken.sample.chain.extend(&deferred.chain);
            self.add(taken, builder)?;
        }
        Ok(())
    }

    fn add(&mut self, taken: Taken, builder: &mut Builder) -> Result<()> {
        let Taken { sample, attribute, mut in_kernel, periods } = taken;
        if sample.has_stack_copy && builder.meta.notes.is_empty() {
            builder.meta.notes.push(CALLERS_LEFT_OUT.into());
        }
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
                true => frames.push(builder.frame(Frame::new(FrameKind::Kernel, None, "[kernel]")).into()),
                false => builder.symbols.push_user(space, address, &mut frames),
            }
        }
        let PerfSample { pid, tid, time_ns, cpu, address, weight, data_source, .. } = sample;
        let access = decode::access(
            &Fields { address, weight, data_source, ibs: sample.raw.as_deref().filter(|_| attribute.ibs) },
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
        periods.into_iter().try_for_each(|(event, period)| {
            let sample = Sample { time_ns, pid, tid, cpu, event, period, access, ..Sample::default() };
            builder.add(&name, frames.clone(), sample)
        })
    }
}
