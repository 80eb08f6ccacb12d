//! Imports the text that `perf script` prints, with or without call chains.

use super::{Builder, lines};
use crate::model::{Frame, FrameId, FrameKind, Pid, Sample, Tid};
use anyhow::{Result, bail};
use std::io::BufRead;

/// The first line of a sample: `comm pid[/tid] [cpu] [time:] [period] event: [rest]`.
struct Header<'l> {
    comm: &'l str,
    event: &'l str,
    sample: Sample,
    rest: &'l str,
}

/// Parses the first line of a sample. The comm may hold spaces and digits, so the fields are read backwards
/// from the event, which is the first word that ends with a colon and has such fields before it.
fn header(line: &str) -> Option<Header<'_>> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let offset = |word: &str| word.as_ptr() as usize - line.as_ptr() as usize;
    let seconds = |word: &str| word.strip_suffix(':').filter(|time| time.contains('.'))?.parse::<f64>().ok();
    let with_event_at = |index: usize, has_period: bool| {
        let mut before = words[..index].iter().copied().rev().peekable();
        let event = words[index].strip_suffix(':').filter(|_| seconds(words[index]).is_none())?;
        let period = if has_period { before.next()?.parse().ok()? } else { 1 };
        let time = before.next_if(|word| seconds(word).is_some()).and_then(seconds);
        let cpu = before
            .next_if(|word| word.starts_with('['))
            .and_then(|cpu| cpu.trim_matches(['[', ']']).parse().ok());
        let ids = before.next().filter(|_| before.peek().is_some())?;
        let (pid, tid) = ids.split_once('/').unwrap_or((ids, ids));
        let id = |text: &str| text.parse::<i32>().ok().map(|id| id as u32);
        let (pid, tid, time_ns) = (Pid(id(pid)?), Tid(id(tid)?), (time.unwrap_or(0.0) * 1e9) as u64);
        let comm = line[..offset(ids)].trim();
        // Without a timestamp, a frame or a folded stack could pass for a header.
        (time.is_some() || !line.starts_with('\t') && !line.contains(';')).then(|| Header {
            comm,
            event,
            sample: Sample { time_ns, pid, tid, cpu, period, ..Sample::default() },
            rest: &line[offset(event) + event.len() + 1..],
        })
    };
    (2..words.len()).find_map(|index| with_event_at(index, true).or_else(|| with_event_at(index, false)))
}

pub fn is_header(line: &str) -> bool {
    header(line).is_some()
}

/// Reads a line such as `address symbol+0x1f (module)`.
fn frame(line: &str) -> Option<Frame> {
    let (address, rest) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
    let address = u64::from_str_radix(address, 16).ok()?;
    let rest = rest.replace(" (deleted))", ")");
    let (symbol, path) =
        rest.strip_suffix(')').and_then(|rest| rest.rsplit_once(" (")).unwrap_or((&rest, "[unknown]"));
    let symbol = symbol.rsplit_once("+0x").map_or(symbol, |(name, _)| name).trim();
    let file = path.rsplit('/').next().unwrap_or_default();
    let name =
        (!["", "[unknown]"].contains(&symbol)).then(|| format!("{:#}", rustc_demangle::demangle(symbol)));
    let in_kernel =
        path.starts_with("[kernel") || file.starts_with("vmlinux") || name.is_some() && address >> 63 == 1;
    let module = if name.is_some() || file.starts_with('[') { file.into() } else { format!("[{file}]") };
    Some(Frame::new(if in_kernel { FrameKind::Kernel } else { FrameKind::Native }, name, &module))
}

/// A sample whose call chain may have more lines to come.
struct PendingSample {
    comm: String,
    sample: Sample,
    /// The frame on the sample's first line, which is used if the sample has no call chain.
    header_frame: Option<Frame>,
    frames: Vec<FrameId>,
}

pub fn read(input: impl BufRead, builder: &mut Builder) -> Result<()> {
    let finish_sample = |pending: Option<PendingSample>, builder: &mut Builder| {
        let Some(PendingSample { comm, sample, header_frame, mut frames }) = pending else { return Ok(()) };
        frames.extend(
            header_frame.filter(|_| frames.is_empty()).map(|header_frame| builder.frame(header_frame)),
        );
        frames.reverse();
        builder.add(&comm, frames, sample)
    };
    let mut pending: Option<PendingSample> = None;
    for line in lines(input) {
        let (number, line) = line?;
        if line.is_empty() || line.starts_with('#') {
            finish_sample(pending.take(), builder)?;
        } else if let Some(header) = header(&line) {
            finish_sample(pending.take(), builder)?;
            let sample = Sample { event: builder.event(header.event), ..header.sample };
            pending = Some(PendingSample {
                comm: header.comm.into(),
                sample,
                header_frame: frame(header.rest),
                frames: Vec::new(),
            });
        } else if let Some(PendingSample { frames, .. }) =
            pending.as_mut().filter(|_| line.starts_with([' ', '\t']))
        {
            // An indented line that is not a frame is a source position, and is skipped.
            frames.extend(frame(&line).map(|frame| builder.frame(frame)));
        } else if !line.contains("PERF_RECORD_") {
            bail!("line {number} is no sample or frame; run `perf script` with its default fields");
        }
    }
    finish_sample(pending, builder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_and_the_period_may_be_absent() {
        for (line, period) in
            [("app 2 41 250 cycles:", 250), ("app 2 41 [003] cycles:", 1), ("app 2 41 1.5: cycles:", 1)]
        {
            let found = header(line).unwrap();
            assert_eq!(
                (found.comm, found.sample.tid, found.sample.period),
                ("app 2", Tid(41), period),
                "{line}"
            );
        }
    }

    #[test]
    fn a_name_may_hold_spaces_and_digits() {
        let found =
            header("  Pingora HTTP 2 41/42 [003] 10.500000:   250 cycles:u:  ff work+0x1 (/bin/a)").unwrap();
        assert_eq!((found.comm, found.event), ("Pingora HTTP 2", "cycles:u"));
        assert_eq!((found.sample.tid, found.sample.cpu, found.sample.period), (Tid(42), Some(3), 250));
        assert_eq!(frame(found.rest).unwrap().label(), "work");
    }
}
