//! Finds out, by trying, whether the kernel has a usable `uprobe_multi`, with which one link holds all of a
//! process's uprobes in a file.

use libbpf_rs::libbpf_sys as sys;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// Whether `uprobe_multi` exists and filters by process. Its first releases filtered by thread, and the
/// kernel's fix for that also made a negative PID an error, which is what the second link tests for. Neither
/// link can attach anything, because `/` is not a regular file.
pub fn works() -> bool {
    // These are the BPF instructions `r0 = 0` and `exit`.
    const RETURN_ZERO: [u64; 2] = [0xb7, 0x95];
    let mut load =
        sys::bpf_prog_load_opts { sz: size_of::<sys::bpf_prog_load_opts>() as _, ..Default::default() };
    load.expected_attach_type = sys::BPF_TRACE_UPROBE_MULTI;
    // SAFETY: each pointer is to a live local of the stated size, and a result of 0 or more is our own
    // descriptor.
    unsafe {
        let code = RETURN_ZERO.as_ptr().cast();
        let fd = sys::bpf_prog_load(
            sys::BPF_PROG_TYPE_KPROBE,
            std::ptr::null(),
            c"GPL".as_ptr(),
            code,
            2,
            &mut load,
        );
        if fd < 0 {
            return false;
        }
        let (program, offset) = (OwnedFd::from_raw_fd(fd), 0);
        let link_errno = |pid| {
            let mut link = sys::bpf_link_create_opts {
                sz: size_of::<sys::bpf_link_create_opts>() as _,
                ..Default::default()
            };
            let multi = &mut link.__bindgen_anon_1.uprobe_multi;
            multi.path = c"/".as_ptr();
            multi.offsets = &raw const offset;
            multi.cnt = 1;
            multi.pid = pid;
            -sys::bpf_link_create(program.as_raw_fd(), -1, sys::BPF_TRACE_UPROBE_MULTI, &link)
        };
        link_errno(0) == libc::EBADF && link_errno(u32::MAX) == libc::EINVAL
    }
}
