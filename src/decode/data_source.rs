//! Decodes a sample's `union perf_mem_data_src`, which says where an access found its data. The bits are
//! those of the kernel's `include/uapi/linux/perf_event.h`.

use crate::model::Source;

/// Whether `mem_op` has `PERF_MEM_OP_LOAD`.
pub fn is_load(word: u64) -> bool {
    word & 0x02 != 0
}

/// The level of the memory hierarchy that served the access, or `None` if the word does not say.
pub fn source(word: u64) -> Option<Source> {
    // These are the fields `mem_lvl`, `mem_lvl_num`, `mem_remote` and `mem_hops`.
    let level_bits = word >> 5 & 0x3fff;
    let level_number = word >> 33 & 0xf;
    let remote = word >> 37 & 1 != 0;
    let hops = word >> 43 & 7;
    let has_level = |bits| level_bits & bits != 0;
    // A level with `PERF_MEM_LVL_MISS` and without `PERF_MEM_LVL_HIT` is only where the data was not.
    let missed = has_level(0x04) && !has_level(0x02);
    Some(match level_number {
        _ if missed => return None,
        0x1 => Source::L1,
        0x2 => Source::L2,
        // Level 0xb is "any cache". A `hops` of 1 is `PERF_MEM_HOPS_0`: another core of the same node.
        0x3 | 0x4 | 0xb if remote && hops != 1 => Source::FarCache,
        // Zen 2 and Zen 3 can't tell the local L3 from another core complex's cache, so AMD's IBS driver sets
        // the bits of both L3 and a remote cache.
        0x0 | 0xb if has_level(0x40) && has_level(0x400) => Source::L3OrCcx,
        0x3 | 0x4 if !remote => Source::L3,
        0x3 | 0x4 | 0xb => Source::OtherCcx,
        0x5 | 0xc => Source::Lfb,
        0xd if remote => Source::FarDram,
        0xd => Source::Dram,
        0x6..=0xa | 0xe => Source::Other,
        // Older kernels fill in only the level bits.
        _ if has_level(0x08) => Source::L1,
        _ if has_level(0x10) => Source::Lfb,
        _ if has_level(0x20) => Source::L2,
        _ if has_level(0x40) => Source::L3,
        _ if has_level(0x80) => Source::Dram,
        _ if has_level(0x300) => Source::FarDram,
        _ if has_level(0xc00) => Source::FarCache,
        _ if has_level(0x3000) => Source::Other,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_and_old_spellings_of_a_level_agree() {
        for (word, level) in
            [(0x2_2908_0142, Source::L1), (0x6_2980_0842, Source::L3), (0x1a_4908_1042, Source::Dram)]
        {
            assert_eq!([source(word), source(word & 0xffff_ffff)], [Some(level); 2], "{word:#x}");
        }
        assert_eq!(source(0x1e_2908_0024), None);
        assert!(!is_load(0x2_2908_0144));
    }
}
