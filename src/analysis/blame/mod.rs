//! Charges each sample to code that the user can change: the innermost Lua function, or else the innermost
//! function of the program's own. What that function had called, in a library or the kernel, is the detail.

mod culprits;
mod kernel;
#[cfg(test)]
mod tests;

pub use culprits::{Culprit, Culprits, Hotspot, MIN_SAMPLES, Tally};

use crate::model::{Frame, FrameKind, Line, LuaMode, Recording, Sample};
pub use kernel::Interruption;
use kernel::KernelWork;

/// The namespaces of the Rust and C++ standard libraries, and of the crates that most async servers are built
/// on. They are linked into the program, so their module does not tell them from its own code.
const LIBRARY_NAMESPACES: [&str; 14] = [
    "alloc",
    "bytes",
    "core",
    "futures_util",
    "h2",
    "hashbrown",
    "http",
    "httparse",
    "mio",
    "parking_lot",
    "socket2",
    "std",
    "tokio",
    "__gnu_cxx",
];
/// Parts of the source paths of libraries: Rust's own, Cargo's dependencies, C headers and OpenResty's Lua.
const LIBRARY_FOLDERS: [&str; 4] = ["/rustc/", "/registry/src/", "/usr/include/", "/resty/"];

/// Where one sample's time is charged.
pub struct Blame<'r> {
    pub function: &'r Frame,
    /// The line of `function` that was running.
    pub line: Option<Line>,
    /// What `function` had called, in words. It is `None` where the function itself was running.
    pub callee: Option<String>,
}

/// Whether the sample landed in one of cachelens's own probes.
pub fn is_in_probe(recording: &Recording, sample: &Sample) -> bool {
    KernelWork::of(recording.frames_of(sample)) == Some(KernelWork::Probe)
}

/// The innermost frame of the sample's stack, unless the sample landed in one of our own probes.
pub fn leaf<'r>(recording: &'r Recording, sample: &Sample) -> Option<&'r Frame> {
    recording.frames_of(sample).next_back().filter(|_| !is_in_probe(recording, sample))
}

/// The first part of a Rust or C++ name, as `tokio` is of `<&tokio::net::TcpStream as Read>::read`.
fn namespace(name: &str) -> Option<&str> {
    name.split_once("::")?.0.rsplit(['<', '&', ' ']).next()
}

/// Whether a frame is code of the program's own. A proxy that is a library, as Pingora is, counts as its own.
fn is_own(frame: &Frame, proxy: Option<&str>) -> bool {
    let (name, module) = (frame.name.as_deref().unwrap_or_default(), frame.module.as_str());
    let is_of_proxy = |text: &str| proxy.is_some_and(|proxy| text.contains(proxy));
    let has_library_source = frame
        .file
        .as_deref()
        .is_some_and(|file| LIBRARY_FOLDERS.iter().any(|folder| file.contains(folder)) && !is_of_proxy(file));
    let is_library = match frame.kind {
        FrameKind::Kernel => true,
        FrameKind::Lua => module == "builtin",
        FrameKind::Native => {
            let is_shared_library =
                module.contains(".so") && (module.starts_with("lib") || module.starts_with("ld-"));
            let is_generated = module.starts_with('[') && (name.is_empty() || module == "[vdso]");
            is_shared_library
                || is_generated
                || name.ends_with("@plt")
                || namespace(name).is_some_and(|first| LIBRARY_NAMESPACES.contains(&first))
        }
    };
    !is_library && !has_library_source
}

/// The depth of the frame that is charged. A function with a name is preferred to a nearer one without. A
/// stack with no code of the program's own is charged to its innermost frame outside the kernel.
fn charged_depth(frames: &[&Frame], proxy: Option<&str>) -> Option<usize> {
    let innermost_own =
        |wanted: fn(&Frame) -> bool| frames.iter().rposition(|frame| wanted(frame) && is_own(frame, proxy));
    innermost_own(|frame| frame.kind == FrameKind::Lua)
        .or_else(|| innermost_own(|frame| frame.name.is_some()))
        .or_else(|| innermost_own(|_| true))
        .or_else(|| frames.iter().rposition(|frame| frame.kind != FrameKind::Kernel))
}

/// Puts into words the work of the frames that a charged function had called, which are given root first.
fn describe_callee(callees: &[&Frame], lua: Option<LuaMode>) -> Option<String> {
    let is_regex = |frame: &&Frame| frame.module == Frame::REGEX || frame.module.starts_with("libpcre");
    Some(match KernelWork::of(callees.iter().copied()) {
        _ if lua == Some(LuaMode::Gc) => "garbage collection".into(),
        _ if callees.iter().any(is_regex) => "a regex".into(),
        Some(KernelWork::SystemCall(name)) => format!("{name} (kernel)"),
        Some(KernelWork::PageFault) => "page faults".into(),
        Some(_) => "the kernel".into(),
        None => callees.iter().rfind(|frame| frame.name.is_some()).or(callees.last())?.label(),
    })
}

impl<'r> Blame<'r> {
    /// Returns `None` for a sample in one of our own probes, in an interrupt, or wholly in the kernel.
    pub fn of(recording: &'r Recording, sample: &Sample) -> Option<Blame<'r>> {
        Some(Blame::with_callers(recording, sample)?.0)
    }

    /// Also returns the program's own named functions that led to the charged one, outermost first.
    pub fn with_callers(
        recording: &'r Recording,
        sample: &Sample,
    ) -> Option<(Blame<'r>, impl Iterator<Item = &'r Frame> + use<'r>)> {
        if let Some(KernelWork::Probe | KernelWork::Interrupt) = KernelWork::of(recording.frames_of(sample)) {
            return None;
        }
        let (frames, proxy) = (Vec::from_iter(recording.frames_of(sample)), recording.meta.known_proxy());
        let depth = charged_depth(&frames, proxy)?;
        let blame = Blame {
            function: frames[depth],
            line: recording.stacks[sample.stack].lines.get(depth).copied().flatten(),
            callee: describe_callee(&frames[depth + 1..], sample.lua),
        };
        let callers = frames.into_iter().take(depth);
        Some((blame, callers.filter(move |frame| frame.name.is_some() && is_own(frame, proxy))))
    }
}
