//! Says what the kernel was doing in a sample.
//!
//! A timer can't interrupt code that has masked interrupts, so its sample lands wherever they are unmasked
//! again, which is usually an unlock. A sample's innermost kernel function therefore misleads, and the way by
//! which the thread entered the kernel is named in its place.

use crate::model::{Frame, FrameKind};

/// Substrings of the kernel symbols that run our probes: the uprobe code, the breakpoint and debug trap
/// handlers of x86 and arm64, and our BPF programs on context switches and socket calls.
const PROBES: [&str; 10] = [
    "uprobe",
    "int3",
    "brk_handler",
    "_debug",
    "_cl_switch",
    "_cl_task_read",
    "_cl_arrival",
    "_cl_read",
    "_cl_write",
    "_cl_close",
];
/// The prefixes of a system call's entry point, and of the functions to which that may jump.
const SYSTEM_CALLS: [&str; 6] = ["__x64_sys_", "__arm64_sys_", "__se_sys_", "__do_sys_", "__sys_", "ksys_"];
/// The functions that dispatch system calls. Where an entry point has jumped, its call is named by the
/// `do_` function that follows.
const DISPATCHERS: [&str; 3] = ["do_syscall_64", "x64_sys_call", "invoke_syscall"];
/// Substrings of the entry points of page faults, on x86 and arm64.
const PAGE_FAULTS: [&str; 2] = ["page_fault", "do_mem_abort"];
/// Substrings of the entry points of interrupts, on x86 and arm64.
const INTERRUPTS: [&str; 5] =
    ["sysvec_", "common_interrupt", "el0_interrupt", "el1_interrupt", "_irq_handler"];
/// A substring of the functions that run softirqs, which is the work that interrupts leave for later.
const SOFTIRQS: &str = "softirq";

/// Why a thread was doing an interrupt's work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    /// A device or another CPU interrupted the thread, which had no part in that.
    FromOutside,
    /// The thread's own call set a softirq off, as sending over loopback does to deliver the packet.
    InOwnCall,
}

impl Interruption {
    /// Takes the names of a stack's kernel frames.
    pub fn of<'n>(mut names: impl Iterator<Item = &'n str> + Clone) -> Option<Interruption> {
        if names.clone().any(|name| INTERRUPTS.iter().any(|part| name.contains(part))) {
            return Some(Interruption::FromOutside);
        }
        names.any(|name| name.contains(SOFTIRQS)).then_some(Interruption::InOwnCall)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelWork<'r> {
    /// The kernel was running one of cachelens's own probes.
    Probe,
    /// The kernel was serving an interrupt, which the interrupted code did not ask for.
    Interrupt,
    SystemCall(&'r str),
    PageFault,
    Other,
}

impl<'r> KernelWork<'r> {
    /// Takes a stack's frames, root first. Returns `None` if none of them is the kernel's.
    pub fn of(frames: impl Iterator<Item = &'r Frame> + Clone) -> Option<KernelWork<'r>> {
        let in_kernel = frames.filter(|frame| frame.kind == FrameKind::Kernel);
        in_kernel.clone().next()?;
        let mut names = in_kernel.filter_map(|frame| frame.name.as_deref());
        let has_any = |name: &str, parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if names.clone().any(|name| has_any(name, &PROBES)) {
            return Some(KernelWork::Probe);
        }
        // The outermost entry decides, so an interrupt inside a system call counts as that call.
        let entry = |name: &'r str| {
            let call = SYSTEM_CALLS.iter().find_map(|prefix| name.strip_prefix(prefix));
            call.map(KernelWork::SystemCall)
                .or(has_any(name, &PAGE_FAULTS).then_some(KernelWork::PageFault))
                .or(has_any(name, &INTERRUPTS).then_some(KernelWork::Interrupt))
        };
        let is_dispatcher = |name: &&str| DISPATCHERS.contains(name);
        let dispatched =
            names.clone().skip_while(|name| !is_dispatcher(name)).find(|name| !is_dispatcher(name));
        let jumped_to = dispatched.and_then(|name| name.strip_prefix("do_")).map(KernelWork::SystemCall);
        Some(jumped_to.or_else(|| names.find_map(entry)).unwrap_or(KernelWork::Other))
    }
}
