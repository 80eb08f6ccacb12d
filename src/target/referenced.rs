//! Which of a process's memory it has touched, by the marks that the CPU leaves in its page tables.

use super::process::{live_dir, read};
use std::ops::Range;

/// A mapping that holds ordinary memory.
#[derive(Debug, PartialEq)]
pub struct Region {
    pub addresses: Range<u64>,
    pub referenced_bytes: u64,
}

/// The TLB is left as it is, so a page that is in it gets no new mark until it leaves.
pub fn clear(pid: u32) -> Option<()> {
    std::fs::write(format!("{}/clear_refs", live_dir(pid)?), "1").ok()
}

pub fn bytes(pid: u32) -> Option<u64> {
    read(&format!("{}/smaps_rollup", live_dir(pid)?))?.lines().find_map(referenced)
}

/// Those that have a marked page.
pub fn regions(pid: u32) -> Vec<Region> {
    live_dir(pid).and_then(|dir| read(&format!("{dir}/smaps"))).map_or(Vec::new(), |text| parse(&text))
}

fn referenced(line: &str) -> Option<u64> {
    Some(line.strip_prefix("Referenced:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

fn parse(smaps: &str) -> Vec<Region> {
    let (mut regions, mut addresses, mut referenced_bytes) = (Vec::new(), 0..0, 0);
    let span = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
    };
    for line in smaps.lines() {
        if let Some(flags) = line.strip_prefix("VmFlags:") {
            let has = |wanted: &str| flags.split_whitespace().any(|flag| flag == wanted);
            // Reading a device's memory can have effects.
            if referenced_bytes > 0 && has("rd") && !["io", "pf", "mm"].into_iter().any(has) {
                regions.push(Region { addresses: addresses.clone(), referenced_bytes });
            }
        } else if let Some(found) = span(line) {
            (addresses, referenced_bytes) = (found, 0);
        } else if let Some(bytes) = referenced(line) {
            referenced_bytes = bytes;
        }
    }
    regions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_touched_ordinary_memory_is_listed() {
        let mapping = |start: u64, kib: u64, flags: &str| {
            format!(
                "{start:x}-{:x} rw-p 0 00:00 0 /a-b\nReferenced:   {kib} kB\nVmFlags: {flags}\n",
                start + 8192
            )
        };
        let text = mapping(0x1000, 4, "rd wr") + &mapping(0x4000, 0, "rd") + &mapping(0x8000, 8, "rd io pf");
        assert_eq!(parse(&text), [Region { addresses: 0x1000..0x3000, referenced_bytes: 4096 }]);
    }
}
