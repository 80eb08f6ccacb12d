//! Attaches the BPF program for probe sites to one process, by whichever means the kernel has.

use super::programs::{Programs, types};
use super::records::Plain;
use crate::model::Pid;
use crate::target::FileOffset;
use anyhow::{Result, ensure};
use libbpf_rs::{Link, MapCore, MapFlags, UprobeMultiOpts, UprobeOpts};
use std::path::Path;
use std::thread::{self, JoinHandle};

/// Tells the site program what to do when the probe with this index is hit.
pub fn write_site(programs: &Programs, index: u32, site: &types::site) -> Result<()> {
    let table = &programs.skeleton.maps.cl_sites;
    ensure!(index < table.max_entries(), "the functions to probe have over {index} copies; probe others");
    Ok(table.update(&index.to_ne_bytes(), site.as_bytes(), MapFlags::ANY)?)
}

/// An instruction to probe, with its index in the kernel's table of sites.
pub struct Place {
    pub offset: FileOffset,
    pub site: u32,
}

/// Probes one file in one process.
pub fn attach(programs: &Programs, pid: Pid, file: &Path, places: &[Place]) -> libbpf_rs::Result<Vec<Link>> {
    let progs = &programs.skeleton.progs;
    if programs.multi_attach {
        let (offsets, cookies) =
            places.iter().map(|&Place { offset, site }| (offset.0 as usize, u64::from(site))).unzip();
        let options = UprobeMultiOpts { offsets, cookies, ..UprobeMultiOpts::default() };
        return Ok(vec![progs.cl_site_multi.attach_uprobe_multi_with_opts(
            pid.0 as i32,
            file,
            "",
            options,
        )?]);
    }
    let attach = |&Place { offset, site }: &Place| {
        let options = UprobeOpts { cookie: site.into(), ..UprobeOpts::default() };
        progs.cl_site.attach_uprobe_with_opts(pid.0 as i32, file, offset.0 as usize, options)
    };
    places.iter().map(attach).collect()
}

/// Closes links side by side on threads, because closing one waits for RCU grace periods while the others keep
/// trapping.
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
