//! Finds the function that a sample's time is charged to, leaving out samples in cachelens's own probes.

use crate::model::{Frame, FrameKind, Recording, Sample};

/// Substrings of the kernel symbols that run our probes: the uprobe code, the breakpoint and debug trap
/// handlers of x86 and arm64, and our BPF program for context switches, `cl_switch`.
const PROBE_FRAMES: [&str; 5] = ["uprobe", "int3", "_cl_switch", "brk_handler", "_debug"];

fn is_probe(frame: &Frame) -> bool {
    let has_probe_name = |name: &String| PROBE_FRAMES.iter().any(|part| name.contains(part));
    frame.kind == FrameKind::Kernel && frame.name.as_ref().is_some_and(has_probe_name)
}

/// The innermost frame of the sample's stack. None if the sample landed in one of our own probes.
pub fn leaf<'r>(recording: &'r Recording, sample: &Sample) -> Option<&'r Frame> {
    recording.frames_of(sample).next_back().filter(|_| !recording.frames_of(sample).any(is_probe))
}
