//! Converts other profilers' files into recordings. It detects and reads `perf.data`, the text of
//! `perf script`, and folded stacks.

mod folded;
mod perf_data;
mod perf_sample;
mod perf_script;

use super::Writer;
use crate::model::{
    Batch, Event, EventId, EventUse, Frame, FrameId, Interner, Meta, Place, Sample, Stack, StackId, Window,
};
use crate::profiles::Profiles;
use crate::target::Symbols;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

/// The number of samples that are written as one chunk of the file. The value is a judgement: larger chunks
/// compress better, but take more memory and must stay under the format's 64 MiB limit.
const SAMPLES_PER_CHUNK: usize = 20_000;
/// The deepest stack that is accepted. This limit and the next two are far above what a real profile needs,
/// and bound the memory and time that a wrong or hostile file can take.
const MAX_STACK_FRAMES: usize = 1 << 16;
const MAX_EVENTS: usize = 4096;
const MAX_LINE_BYTES: u64 = 16 << 20;

/// Collects samples from any format, and writes them a chunk at a time.
struct Builder<'w> {
    writer: &'w mut Writer,
    meta: Meta,
    symbols: Symbols,
    stacks: Interner<Stack, StackId>,
    threads: Interner<String>,
    /// The names of the memory mappings that sampled data addresses fall in.
    regions: Interner<String>,
    samples: Vec<Sample>,
    /// The recording's only window (period of counts), which covers the whole input.
    window: Window,
    /// The time of the first sample, on the input's own clock.
    first_ns: Option<u64>,
    /// The number of samples, by thread name.
    counts: BTreeMap<String, usize>,
}

impl Builder<'_> {
    /// The id of the event with this name, which is added if it is new.
    fn event(&mut self, name: &str) -> EventId {
        let events = &mut self.meta.events;
        let index = events.iter().position(|event| event.name == name).unwrap_or_else(|| {
            events.push(Event { source: Some(name.into()), ..Event::new(name, EventUse::Sampled) });
            events.len() - 1
        });
        EventId(index as u32)
    }

    fn frame(&mut self, frame: Frame) -> FrameId {
        self.symbols.frames.intern(frame)
    }

    /// Adds a sample. `frames` are root first, and the sample's time is on the input's own clock.
    fn add(&mut self, thread: &str, frames: Vec<impl Into<Place>>, sample: Sample) -> Result<()> {
        ensure!(
            frames.len() <= MAX_STACK_FRAMES,
            "a stack has over {MAX_STACK_FRAMES} frames; check that it is a profile"
        );
        ensure!(self.meta.events.len() <= MAX_EVENTS, "it has over {MAX_EVENTS} events; keep those to draw");
        let time_ns = sample.time_ns.saturating_sub(*self.first_ns.get_or_insert(sample.time_ns));
        self.window.duration_ns = self.window.duration_ns.max(time_ns);
        *self.counts.entry(thread.into()).or_default() += 1;
        let thread = self.threads.intern(thread.into());
        let stack = self.stacks.intern(Stack::new(frames, None));
        self.samples.push(Sample { time_ns, thread, stack, ..sample });
        if self.samples.len() >= SAMPLES_PER_CHUNK { self.flush(false) } else { Ok(()) }
    }

    /// Writes what is new as one chunk. The program is named after the thread with the most samples.
    fn flush(&mut self, last: bool) -> Result<()> {
        self.meta.program = self
            .counts
            .iter()
            .max_by_key(|&(_, samples)| samples)
            .map(|(name, _)| name.clone())
            .unwrap_or_default();
        self.writer.write(&Batch {
            meta: Some(self.meta.clone()),
            threads: self.threads.take_new(),
            regions: self.regions.take_new(),
            stacks: self.stacks.take_new(),
            samples: std::mem::take(&mut self.samples),
            windows: last.then(|| self.window.clone()).into_iter().collect(),
            last,
            ..self.symbols.take_new()
        })
    }
}

/// The input's lines, numbered from 1 and without their endings, blank ones included.
fn lines(mut input: impl BufRead) -> impl Iterator<Item = Result<(usize, String)>> {
    (1..).map_while(move |number| {
        let mut line = Vec::new();
        match input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(length) if length as u64 == MAX_LINE_BYTES => Some(Err(anyhow::anyhow!(
                "line {number} is over 16 MiB, which no stack needs; check that it is a profile"
            ))),
            Ok(_) if line.trim_ascii_end().contains(&b'\r') => Some(Err(anyhow::anyhow!(
                "line {number} has a carriage return inside it; save the file with LF or CRLF endings"
            ))),
            Ok(_) => Some(Ok((
                number,
                String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').trim_end().into(),
            ))),
            Err(error) => Some(Err(error.into())),
        }
    })
}

/// Opens the input. A pipe is copied to a file first, because `perf.data` keeps its tables at the end.
fn open(path: &Path) -> io::Result<File> {
    let mut source = File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
    if source.metadata()?.is_file() {
        return Ok(source);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut source, &mut copy)?;
    copy.rewind().map(|()| copy)
}

pub struct Imported {
    pub samples: usize,
    /// What the input held that the recording does not, and how to get it.
    pub notes: Vec<String>,
}

/// Imports the file at `path` into `writer`. `folded_event` names the event that folded stacks count, since
/// that format does not say.
pub fn import(
    path: &Path,
    meta: Meta,
    folded_event: &str,
    profiles: &Profiles,
    writer: &mut Writer,
) -> Result<Imported> {
    let file = open(path)
        .map_err(|error| anyhow::anyhow!("can't open {}: {error}; check the name", path.display()))?;
    let (symbols, stacks, threads, regions, samples, window, first_ns, counts) = Default::default();
    let mut builder =
        Builder { writer, meta, symbols, stacks, threads, regions, samples, window, first_ns, counts };
    let mut input = BufReader::with_capacity(1 << 20, file);
    let read = |builder: &mut Builder| {
        let head = input.fill_buf()?;
        let text = String::from_utf8_lossy(head);
        let first_line = text
            .lines()
            .map(|line| line.trim_start_matches('\u{feff}'))
            .find(|line| !line.trim().is_empty() && !line.starts_with('#'));
        let first_line = first_line.unwrap_or_default().trim_end();
        if head.starts_with(b"PERFILE2") || head.starts_with(b"2ELIFREP") {
            perf_data::read(input, profiles, builder).map(|()| "perf.data")
        } else if head.starts_with(super::MAGIC) {
            bail!("it is a recording already; give it to `cachelens report`")
        } else if head.contains(&0) {
            bail!("it is not perf.data or UTF-8 text; unpack it, or save it as UTF-8")
        } else if perf_script::is_header(first_line) {
            perf_script::read(input, builder).map(|()| "perf script")
        } else {
            folded::read(input, folded_event, builder).map(|()| "folded stacks")
        }
    };
    let format = { read }(&mut builder).with_context(|| format!("can't import {}", path.display()))?;
    let samples = builder.counts.values().sum();
    ensure!(samples > 0, "{} holds no samples; check that its target was busy", path.display());
    builder.meta.imported = Some(format.into());
    builder.flush(true).map(|()| Imported { samples, notes: builder.meta.notes })
}
