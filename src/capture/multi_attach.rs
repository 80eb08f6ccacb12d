//! Finds out, by trying, whether one link can hold all of a process's uprobes.

use libbpf_rs::libbpf_sys as sys;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// Whether `uprobe_multi` exists and filters by process. Its first releases filtered by thread, and the same fix
/// made a negative PID an error. Neither call can attach anything, because `/` is no regular file.
pub fn works() -> bool {
    const RETURN_ZERO: [u64; 2] = [0xb7, 0x95];
    let mut load =
        sys::bpf_prog_load_opts { sz: size_of::<sys::bpf_prog_load_opts>() as _, ..Default::default() };
    load.expected_attach_type = sys::BPF_TRACE_UPROBE_MULTI;
    // SAFETY: each pointer is to a live local of the stated size, and a result of 0 or more is our own descriptor.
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
        let create = |pid| {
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
        create(0) == libc::EBADF && create(u32::MAX) == libc::EINVAL
    }
}
