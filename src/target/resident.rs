//! Lists a process's resident pages, from `smaps` and `pagemap`. Reading those changes nothing in the
//! process.

use super::process::{live_dir, read};
use crate::model::Pid;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The bit of a `pagemap` entry that says that the page is in RAM.
const PAGE_PRESENT: u64 = 1 << 63;
/// The bit that says that no other process maps the page.
const PAGE_EXCLUSIVE: u64 = 1 << 56;
/// The bits that hold the physical page frame number. They read as 0 without `CAP_SYS_ADMIN`.
const PAGE_FRAME: u64 = (1 << 55) - 1;
/// The entries of `pagemap` that are read at once, which bounds the buffer at 128 KiB.
const PAGES_IN_A_READ: u64 = 1 << 14;
/// A sparse mapping beyond this size is not listed. `pagemap` has an entry for every page, resident or not,
/// so a mapping of this size already takes 128 MiB of reading.
const LARGEST_SPARSE_BYTES: u64 = 64 << 30;
/// A mapping is sparse if it is over this many times the size of its resident part. The ratio bounds the
/// entries that are read for each resident page of a huge mapping.
const SPARSE_RATIO: u64 = 16;

#[derive(Debug, Default, PartialEq)]
pub struct Resident {
    /// The ranges of resident pages, in order of address.
    pub runs: Vec<Range<u64>>,
    /// Resident memory that is left out, because its mapping is too large and sparse to list.
    pub unlisted_bytes: u64,
}

impl Resident {
    /// The range of resident pages that holds an address.
    pub fn run_at(&self, address: u64) -> Option<&Range<u64>> {
        self.runs.get(self.runs.partition_point(|run| run.end <= address)).filter(|run| run.start <= address)
    }
}

/// Whether two processes have one copy of what is at an address: a page of shared memory or of a file, or one
/// that neither has written since their fork. Where page frame numbers read as 0, it is enough that each
/// shares its page with some process. Returns `None` if either has gone.
pub fn is_one_copy(pids: [Pid; 2], address: u64) -> Option<bool> {
    let entry = |pid| {
        let (pagemap, mut bytes) = (File::open(format!("{}/pagemap", live_dir(pid)?)).ok()?, [0; 8]);
        pagemap.read_exact_at(&mut bytes, address / rustix::param::page_size() as u64 * 8).ok()?;
        Some(u64::from_ne_bytes(bytes) & (PAGE_PRESENT | PAGE_EXCLUSIVE | PAGE_FRAME))
    };
    if pids[0] == pids[1] {
        return Some(true);
    }
    let (first, second) = (entry(pids[0])?, entry(pids[1])?);
    Some(first == second && first & !PAGE_FRAME == PAGE_PRESENT)
}

/// A mapping of ordinary, readable memory that has resident pages.
#[derive(Debug, PartialEq)]
struct Mapping {
    addresses: Range<u64>,
    resident_bytes: u64,
}

/// Lists a process's resident memory, or returns `None` if the process has gone.
pub fn list(pid: Pid) -> Option<Resident> {
    let dir = live_dir(pid)?;
    let pagemap = File::open(format!("{dir}/pagemap")).ok()?;
    let mut resident = Resident::default();
    for Mapping { addresses, resident_bytes } in parse_smaps(&read(&format!("{dir}/smaps"))?) {
        let bytes = addresses.end - addresses.start;
        if resident_bytes >= bytes {
            resident.runs.push(addresses);
        } else if bytes > LARGEST_SPARSE_BYTES.max(SPARSE_RATIO * resident_bytes) {
            resident.unlisted_bytes += resident_bytes;
        } else {
            add_present_pages(&pagemap, addresses, &mut resident.runs)?;
        }
    }
    Some(resident)
}

fn add_present_pages(pagemap: &File, addresses: Range<u64>, runs: &mut Vec<Range<u64>>) -> Option<()> {
    let page_bytes = rustix::param::page_size() as u64;
    let pages = addresses.start / page_bytes..addresses.end / page_bytes;
    for first in pages.clone().step_by(PAGES_IN_A_READ as usize) {
        let mut entries = vec![0u64; PAGES_IN_A_READ.min(pages.end - first) as usize];
        pagemap.read_exact_at(bytemuck::cast_slice_mut(&mut entries), first * 8).ok()?;
        for (page, _) in (first..).zip(entries).filter(|(_, entry)| entry & PAGE_PRESENT != 0) {
            let start = page * page_bytes;
            match runs.last_mut().filter(|run| run.end == start) {
                Some(run) => run.end += page_bytes,
                None => runs.push(start..start + page_bytes),
            }
        }
    }
    Some(())
}

fn parse_smaps(smaps: &str) -> Vec<Mapping> {
    let mut mappings = Vec::new();
    let mut addresses = 0..0;
    let mut resident_bytes = 0;
    let address_range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
    };
    // The kernel leaves pages of hugetlbfs out of `Rss`.
    let resident = |line: &str| {
        let (name, size) = line.split_once(':')?;
        let kib = size.trim().strip_suffix(" kB").filter(|_| name == "Rss" || name.ends_with("_Hugetlb"))?;
        Some(kib.parse::<u64>().ok()? << 10)
    };
    for line in smaps.lines() {
        if let Some(flags) = line.strip_prefix("VmFlags:") {
            let has = |wanted: &str| flags.split_whitespace().any(|flag| flag == wanted);
            // Reading a device's memory can have side effects, so I/O, raw-PFN and mixed mappings are left
            // out.
            if resident_bytes > 0 && has("rd") && !["io", "pf", "mm"].into_iter().any(has) {
                mappings.push(Mapping { addresses: addresses.clone(), resident_bytes });
            }
        } else if let Some(range) = address_range(line) {
            (addresses, resident_bytes) = (range, 0);
        } else {
            resident_bytes += resident(line).unwrap_or(0);
        }
    }
    mappings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_resident_ordinary_memory_is_listed() {
        let mapping = |start: u64, sizes: &str, flags: &str| {
            format!(
                "{start:x}-{:x} rw-p 0 00:00 0 /a-b\nSize: 8 kB\n{sizes}\nVmFlags: {flags}\n",
                start + 8192
            )
        };
        let text = [
            mapping(0x1000, "Rss:   4 kB", "rd wr"),
            mapping(0x4000, "Rss: 0 kB", "rd"),
            mapping(0x8000, "Rss: 8 kB", "rd io pf"),
            mapping(0xc000, "Rss: 0 kB\nPrivate_Hugetlb: 8 kB", "rd ht"),
        ];
        let listed = |addresses, resident_bytes| Mapping { addresses, resident_bytes };
        assert_eq!(parse_smaps(&text.concat()), [listed(0x1000..0x3000, 4096), listed(0xc000..0xe000, 8192)]);
    }

    #[test]
    fn a_page_is_listed_only_once_it_has_been_touched() {
        let page = rustix::param::page_size();
        let mut memory = memmap2::MmapMut::map_anon(8 * page).unwrap();
        (memory[2 * page], memory[5 * page]) = (1, 1);
        let runs = list(Pid::own()).unwrap().runs;
        let is_listed =
            |index: &usize| runs.iter().any(|run| run.contains(&(memory[index * page..].as_ptr() as u64)));
        assert_eq!((0..8).filter(is_listed).collect::<Vec<_>>(), [2, 5]);
    }
}
