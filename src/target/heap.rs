//! Finds the allocated block that holds an address, in the heaps that put a header before each block.
//!
//! glibc's `malloc` and LuaJIT's allocator both descend from Doug Lea's. The word before a block holds its
//! size and some flags, and the next block follows at once. So the search goes back from the address to a
//! word that could be its header, and accepts that if several valid headers follow it. The search needs none
//! of the allocator's own state, which changes while it is read.

use super::Memory;
use super::resident::Resident;
use std::collections::BTreeSet;
use std::ops::Range;

const WORD_BYTES: u64 = 8;
/// Both allocators align a block that has a mapping to itself to this, whatever the size of a page.
const PAGE_BYTES: u64 = 4096;
/// The low bits of a header, which are flags.
const FLAGS: u64 = 7;
const PREVIOUS_IN_USE: u64 = 1;
/// In Lea's format this flag marks a block that is in use. In both formats, as the only flag set, it can mark
/// a block that has a mapping to itself.
const IN_USE_OR_MAPPED: u64 = 2;
/// The bytes that Lea's format keeps at the end of such a mapping.
const MAPPING_FOOTER_BYTES: u64 = 32;
/// A larger number is a pointer or a pair of fields, and not a size.
const POSSIBLE_SIZES: Range<u64> = 32..1 << 32;
/// The number of valid headers that must follow a candidate, since other data sometimes passes for a header.
/// Chosen by judgement: fewer admit more false blocks, and more lose real ones near the end of a heap.
const CONFIRMING_HEADERS: usize = 4;
/// The search always goes back this far. By default, a larger block gets a mapping to itself.
const NEAR_BYTES: u64 = 128 << 10;
/// The search goes back this far at most, so a larger block has no size. A round figure, which bounds
/// what one fruitless search reads.
const FAR_BYTES: u64 = 16 << 20;
/// The most that all the searches beyond `NEAR_BYTES` may read together. Reading evicts the target's data
/// from the CPU's caches, as well as costing time. A round figure: about eight searches of `FAR_BYTES`.
const FAR_ALLOWANCE_BYTES: u64 = 128 << 20;
/// A search is given up after this many false headers, as in an array of integers. Each takes a system call.
/// A round figure: a lower one would leave more blocks that hold integers without a size.
const MAX_FALSE_HEADERS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// glibc's, in which only the next header says whether a block is in use.
    Glibc,
    /// Doug Lea's own, which LuaJIT keeps.
    Lea,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    /// The bytes that the program may use.
    pub addresses: Range<u64>,
    pub format: Format,
}

impl Block {
    pub fn bytes(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// The size rounded up to a power of two. What the allocator may have added is left out first, or a block that
    /// was asked for as a power of two would count as twice that.
    pub fn size_class(&self) -> u64 {
        let added_bytes = if self.bytes() >= NEAR_BYTES { PAGE_BYTES } else { WORD_BYTES };
        (self.bytes() - added_bytes).next_power_of_two().max(POSSIBLE_SIZES.start)
    }
}

/// One process's memory, of which only resident pages are read, so that no search brings a page in.
#[derive(Clone, Copy)]
pub struct Heap<'h> {
    pub memory: &'h Memory,
    pub resident: &'h Resident,
}

fn size_of_block(header: u64) -> Option<u64> {
    Some(header & !FLAGS).filter(|size| POSSIBLE_SIZES.contains(size))
}

/// The address and the value of each word in `bytes`, which were read from `start`.
fn words_from(start: u64, bytes: &[u8]) -> impl DoubleEndedIterator<Item = (u64, u64)> {
    let words = bytes.chunks_exact(WORD_BYTES as usize).enumerate();
    words.map(move |(index, word)| (start + index as u64 * WORD_BYTES, bytemuck::pod_read_unaligned(word)))
}

impl Heap<'_> {
    fn word(self, address: u64) -> Option<u64> {
        self.resident.run_at(address)?;
        self.memory.words(address).map(|[word]| word)
    }

    /// The block whose header is the word at `at`, if it is one.
    fn block_after(self, at: u64, header: u64) -> Option<Block> {
        let size = size_of_block(header)?;
        let format = if header & IN_USE_OR_MAPPED == 0 { Format::Glibc } else { Format::Lea };
        let format = self
            .format_if_mapped(at, header)
            .or_else(|| self.starts_header_chain(at, header, format).then_some(format))?;
        Some(Block { addresses: at + WORD_BYTES..at + size, format })
    }

    /// The word before the header of a block with its own mapping is its distance from that mapping's start.
    /// Lea's format sets the lowest bit of that word.
    fn format_if_mapped(self, at: u64, header: u64) -> Option<Format> {
        (header & FLAGS == IN_USE_OR_MAPPED && header >= NEAR_BYTES).then_some(())?;
        let before = self.word(at - WORD_BYTES)?;
        let (format, footer_bytes) =
            if before & 1 == 0 { (Format::Glibc, 0) } else { (Format::Lea, MAPPING_FOOTER_BYTES) };
        let (offset, end) = (before & !1, at - WORD_BYTES + (header & !FLAGS) + footer_bytes);
        (offset == (at - WORD_BYTES) % PAGE_BYTES && end.is_multiple_of(PAGE_BYTES)).then_some(format)
    }

    /// Whether headers of this format follow one another from `at`.
    fn starts_header_chain(self, mut at: u64, mut header: u64, format: Format) -> bool {
        for confirmed in 0..CONFIRMING_HEADERS {
            let Some(size) = size_of_block(header) else { return false };
            at += size;
            // The free space at the top of glibc's heap is a last block, which ends with its page.
            let is_top = format == Format::Glibc && confirmed > 0 && at % PAGE_BYTES == WORD_BYTES;
            let agrees = |next: &u64| match format {
                Format::Lea => (next & PREVIOUS_IN_USE != 0) == (header & IN_USE_OR_MAPPED != 0),
                Format::Glibc => {
                    let is_free = next & PREVIOUS_IN_USE == 0;
                    (at % 16, size % 16, next & IN_USE_OR_MAPPED) == (WORD_BYTES, 0, 0)
                        && (!is_free || self.word(at - WORD_BYTES) == Some(size))
                }
            };
            match self.word(at).filter(|&next| size_of_block(next).is_some()).filter(agrees) {
                Some(next) => header = next,
                None => return is_top,
            }
        }
        true
    }

    /// Whether the word at `at` only seems to head a large block. A short string reads as a size of
    /// megabytes, and in a dense heap a true header often lies that far on. The mistake shows when the
    /// supposed block's first page holds the headers of small blocks.
    fn is_among_small_blocks(self, at: u64, header: u64) -> bool {
        let start = at + WORD_BYTES;
        let is_doubtful = header >= NEAR_BYTES
            && self.format_if_mapped(at, header).is_none()
            && self.resident.run_at(start).is_some_and(|run| start + PAGE_BYTES <= run.end);
        let Some(first_page) = is_doubtful.then(|| self.memory.read(start, PAGE_BYTES)).flatten() else {
            return false;
        };
        words_from(start, &first_page)
            .any(|(at, word)| word < PAGE_BYTES && self.block_after(at, word).is_some())
    }

    /// Searches `within`, from its end backwards, for the header of the block that holds `address`.
    fn search(self, within: Range<u64>, address: u64) -> Option<Block> {
        let (mut end, mut piece_bytes, mut false_headers) = (within.end, PAGE_BYTES, 0);
        while end > within.start {
            let start = end.saturating_sub(piece_bytes).max(within.start);
            let piece = self.memory.read(start, end - start)?;
            for (at, header) in words_from(start, &piece).rev() {
                if size_of_block(header).is_some_and(|size| at + size > address) {
                    match self.block_after(at, header).filter(|_| !self.is_among_small_blocks(at, header)) {
                        None if false_headers < MAX_FALSE_HEADERS => false_headers += 1,
                        found => return found,
                    }
                }
            }
            (end, piece_bytes) = (start, (4 * piece_bytes).min(NEAR_BYTES));
        }
        None
    }
}

/// Finds blocks, and remembers the long searches. Workers that were forked have their large blocks at the same
/// addresses, so one finder serves them all.
#[derive(Default)]
pub struct BlockFinder {
    /// The addresses of the headers that long searches found. Each is checked again before it is used.
    far_headers: BTreeSet<u64>,
    /// The addresses around which a long search found nothing.
    fruitless: Vec<Range<u64>>,
    far_bytes_read: u64,
}

impl BlockFinder {
    pub fn block_at(&mut self, heap: Heap, address: u64) -> Option<Block> {
        let remembered = self.far_headers.range(..=address).next_back();
        let remembered = remembered.and_then(|&at| heap.block_after(at, heap.word(at)?));
        if let Some(block) = remembered.filter(|block| address < block.addresses.end) {
            return Some(block);
        }
        let end = (address / WORD_BYTES + 1) * WORD_BYTES;
        let run_start = heap.resident.run_at(address)?.start;
        let [near, far] = [NEAR_BYTES, FAR_BYTES].map(|bytes| end.saturating_sub(bytes).max(run_start));
        heap.search(near..end, address).or_else(|| self.search_far(heap, far..near, address))
    }

    fn search_far(&mut self, heap: Heap, within: Range<u64>, address: u64) -> Option<Block> {
        if self.far_bytes_read > FAR_ALLOWANCE_BYTES
            || self.fruitless.iter().any(|range| range.contains(&address))
        {
            return None;
        }
        let found = heap.search(within.clone(), address);
        let header = found.as_ref().map(|block| block.addresses.start - WORD_BYTES);
        self.far_bytes_read += within.end - header.unwrap_or(within.start);
        match header {
            Some(header) => _ = self.far_headers.insert(header),
            None => self.fruitless.push(within.start..address + NEAR_BYTES),
        }
        found
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;
    use crate::model::Pid;
    use crate::target::resident;

    #[test]
    fn a_text_that_reads_as_a_size_is_no_header() {
        // Each block is in Lea's format and has five words. The first holds a text that reads as 3 MiB.
        let header = 5 * WORD_BYTES + IN_USE_OR_MAPPED + PREVIOUS_IN_USE;
        let (mut words, text) = ([header, 0, 0, 0, 0].repeat(100_000), u64::from_le_bytes(*b"300\0\0\0\0\0"));
        words[2] = text;
        assert_eq!(words[2 + (text / WORD_BYTES) as usize], header, "that far on, there is a true header");

        let start = std::hint::black_box(&words).as_ptr() as u64;
        let (memory, resident) = (Memory::open(Pid::own()), resident::list(Pid::own()).unwrap());
        let heap = Heap { memory: &memory, resident: &resident };
        let found = BlockFinder::default().block_at(heap, start + 3 * WORD_BYTES);
        assert_eq!(found.map(|block| block.addresses), Some(start + WORD_BYTES..start + 5 * WORD_BYTES));
    }

    #[test]
    fn nearly_every_block_of_glibc_is_found_from_inside_it_and_none_wrongly() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut fill = |bytes: usize| Vec::from_iter((0..bytes).map(|_| random.alphabetic() as u8));
        // The last blocks are followed by the search's own buffers, so it takes several large ones to confirm one.
        let sizes = [24, 100, 1000, 50_000].repeat(50).into_iter().chain([3 << 20; CONFIRMING_HEADERS + 2]);
        let blocks: Vec<Vec<u8>> = sizes.map(&mut fill).collect();
        let (memory, resident) = (Memory::open(Pid::own()), resident::list(Pid::own()).unwrap());
        let (heap, mut finder) = (Heap { memory: &memory, resident: &resident }, BlockFinder::default());
        let mut found_sizes = Vec::new();
        for block in &blocks {
            let start = block.as_ptr() as u64;
            let Some(found) = finder.block_at(heap, start + block.len() as u64 * 2 / 3) else { continue };
            assert_eq!((found.addresses.start, found.format), (start, Format::Glibc));
            assert!(found.bytes() >= block.len() as u64);
            found_sizes.push(block.len());
        }
        // Other tests allocate meanwhile, which can break a chain of headers as it is read.
        assert!(found_sizes.len() > 180 && found_sizes.contains(&(3 << 20)), "{found_sizes:?}");
    }
}
