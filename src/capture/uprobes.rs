//! Attaches the request-tracking BPF program to the probed instructions, or sites, of one process. It uses
//! `uprobe_multi` where the kernel has it, and one link for each uprobe elsewhere.

use super::programs::{Programs, types};
use super::records::Plain;
use crate::model::{Accounting, Pid};
use crate::target::FileOffset;
use anyhow::{Result, ensure};
use libbpf_rs::{Link, MapCore, MapFlags, UprobeMultiOpts, UprobeOpts};
use std::path::Path;
use std::thread::{self, JoinHandle};

/// Tells the BPF program what to do when the site with this index is hit.
pub fn write_site(programs: &Programs, index: u32, site: &types::site) -> Result<()> {
    let table = &programs.skeleton.maps.cl_sites;
    ensure!(index < table.max_entries(), "the functions to probe have over {index} copies; probe others");
    Ok(table.update(&index.to_ne_bytes(), site.as_bytes(), MapFlags::ANY)?)
}

/// An instruction to probe, with its index in the BPF map of sites.
pub struct ProbePoint {
    pub offset: FileOffset,
    pub site: u32,
}

/// Probes one file in one process.
pub fn attach(
    programs: &Programs,
    accounting: Accounting,
    pid: Pid,
    file: &Path,
    places: &[ProbePoint],
) -> libbpf_rs::Result<Vec<Link>> {
    let progs = &programs.skeleton.progs;
    let (for_many, for_one) = match accounting {
        Accounting::Uprobes => (&progs.cl_site_multi, &progs.cl_site),
        _ => (&progs.cl_move_multi, &progs.cl_move),
    };
    if programs.multi_attach {
        let (offsets, cookies) =
            places.iter().map(|&ProbePoint { offset, site }| (offset.0 as usize, u64::from(site))).unzip();
        let options = UprobeMultiOpts { offsets, cookies, ..UprobeMultiOpts::default() };
        return Ok(vec![for_many.attach_uprobe_multi_with_opts(pid.0 as i32, file, "", options)?]);
    }
    let attach = |&ProbePoint { offset, site }: &ProbePoint| {
        let options = UprobeOpts { cookie: site.into(), ..UprobeOpts::default() };
        for_one.attach_uprobe_with_opts(pid.0 as i32, file, offset.0 as usize, options)
    };
    places.iter().map(attach).collect()
}

/// Closes links in parallel, on a thread each. Closing a link waits for RCU grace periods, and closing them
/// in turn would leave the later probes trapping meanwhile.
#[derive(Default)]
pub struct LinkCloser(Vec<JoinHandle<()>>);

impl LinkCloser {
    pub fn close(&mut self, links: Vec<Link>) {
        self.0.retain(|thread| !thread.is_finished());
        for link in links {
            // If the thread can't be spawned, the link is closed on this thread.
            self.0.extend(thread::Builder::new().stack_size(64 << 10).spawn(move || drop(link)));
        }
    }
}

impl Drop for LinkCloser {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}
