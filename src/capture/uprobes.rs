//! Attaches the site program to one process, by whichever means the kernel has.

use super::programs::Programs;
use libbpf_rs::{Link, UprobeMultiOpts, UprobeOpts, libbpf_sys as sys};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::thread::{self, JoinHandle};

/// `places` are file offsets, each with its index in the table of sites.
pub fn attach(
    programs: &Programs,
    pid: u32,
    file: &Path,
    places: &[(u64, u32)],
) -> libbpf_rs::Result<Vec<Link>> {
    let progs = &programs.skeleton.progs;
    if programs.multi_attach {
        let (offsets, cookies) =
            places.iter().map(|&(offset, site)| (offset as usize, u64::from(site))).unzip();
        let options = UprobeMultiOpts { offsets, cookies, ..UprobeMultiOpts::default() };
        return Ok(vec![progs.cl_site_multi.attach_uprobe_multi_with_opts(pid as i32, file, "", options)?]);
    }
    let attach = |&(offset, site): &(u64, u32)| {
        let options = UprobeOpts { cookie: site.into(), ..UprobeOpts::default() };
        progs.cl_site.attach_uprobe_with_opts(pid as i32, file, offset as usize, options)
    };
    places.iter().map(attach).collect()
}

/// Closing a link waits for grace periods, and the other links keep trapping meanwhile. So they close side by side.
#[derive(Default)]
pub struct Closer(Vec<JoinHandle<()>>);

impl Closer {
    pub fn close(&mut self, links: Vec<Link>) {
        self.0.retain(|thread| !thread.is_finished());
        for link in links {
            // If no thread can be had, the link is dropped here.
            self.0.extend(thread::Builder::new().stack_size(64 << 10).spawn(move || drop(link)));
        }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Whether `uprobe_multi` exists and filters by process. Its first releases filtered by thread, and the same fix
/// made a negative PID an error. Neither call can attach anything, because `/` is no regular file.
pub fn multi_attach_works() -> bool {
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
            (multi.path, multi.offsets, multi.cnt, multi.pid) = (c"/".as_ptr(), &raw const offset, 1, pid);
            -sys::bpf_link_create(program.as_raw_fd(), -1, sys::BPF_TRACE_UPROBE_MULTI, &link)
        };
        create(0) == libc::EBADF && create(u32::MAX) == libc::EINVAL
    }
}
