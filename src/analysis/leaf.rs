//! The function that a sample's time is charged to.

use crate::model::{Frame, FrameKind, Recording, Sample};

/// Parts of the names of the kernel's functions that run our probes.
const PROBE_FRAMES: [&str; 5] = ["uprobe", "int3", "_cl_switch", "brk_handler", "_debug"];

fn is_probe(frame: &Frame) -> bool {
    let named = |name: &String| PROBE_FRAMES.iter().any(|part| name.contains(part));
    frame.kind == FrameKind::Kernel && frame.name.as_ref().is_some_and(named)
}

/// The innermost frame of the sample's stack. None if the sample landed in one of our own probes.
pub fn leaf<'r>(recording: &'r Recording, sample: &Sample) -> Option<&'r Frame> {
    recording.frames_of(sample).next_back().filter(|_| !recording.frames_of(sample).any(is_probe))
}
