//! Decodes the op registers of AMD's Instruction-Based Sampling (IBS). The raw record is the same on every
//! kernel, unlike the driver's reading of it. The bits are those of the kernel's
//! `arch/x86/include/asm/amd-ibs.h`.

use crate::model::{Access, CpuId, Source};

/// The offsets of the registers in a raw record, which begins with four bytes of capabilities.
const DATA2: usize = 28;
const DATA3: usize = 36;
const LINEAR_ADDRESS: usize = 44;
/// The capability bit `IBS_CAPS_ZEN4`, which announces the extended data sources.
const CAPS_ZEN4: u32 = 1 << 11;

/// Reads one raw record. Returns `None` if it is too short to hold the registers.
pub fn decode(raw: &[u8], cpu: &CpuId) -> Option<Access> {
    let register = |offset: usize| Some(u64::from_le_bytes(*raw.get(offset..)?.first_chunk()?));
    let caps = u32::from_le_bytes(*raw.first_chunk()?);
    let data2 = register(DATA2)?;
    let data3 = register(DATA3)?;
    let bit = |n: u32| data3 >> n & 1 != 0;
    let (load, store) = (bit(0), bit(1));
    let (l1_miss, l2_miss) = (bit(7), bit(20));
    let uncached = bit(13) || bit(14);
    // The load joined a miss that was already in flight, or was a software prefetch.
    let (joined_miss, prefetch) = (bit(16), bit(21));
    let has_address = bit(17);
    // By AMD's erratum 1293, either case leaves DATA2 and the L2-miss bit stale on Milan (Zen 3).
    let stale = cpu.family == 0x19 && cpu.model <= 0x0f && (joined_miss || prefetch);
    let source = match () {
        _ if !load && !store => None,
        _ if uncached => Some(Source::Other),
        _ if !l1_miss => Some(Source::L1),
        _ if !stale && !l2_miss => Some(Source::L2),
        _ => beyond_l2(data2, caps & CAPS_ZEN4 != 0)
            .filter(|_| load && !stale)
            .or(joined_miss.then_some(Source::Lfb)),
    };
    Some(Access {
        address: register(LINEAR_ADDRESS).filter(|_| (load || store) && has_address),
        latency: Some((data3 >> 32 & 0xffff) as u32).filter(|&cycles| load && l1_miss && cycles > 0),
        source,
        region: None,
    })
}

/// Reads the source of a load that missed L2. From Zen 4 on, the field has two more bits and other values.
fn beyond_l2(data2: u64, zen4: bool) -> Option<Source> {
    let high_bits = if zen4 { data2 >> 6 & 3 } else { 0 };
    let remote_node = data2 >> 4 & 1 != 0;
    Some(match (high_bits << 3 | data2 & 7, zen4) {
        (1, true) => Source::L3,
        (2, true) => Source::OtherCcx,
        (2, false) => Source::L3OrCcx,
        (3, _) if remote_node => Source::FarDram,
        (3, _) => Source::Dram,
        (4, false) | (5, true) => Source::FarCache,
        (7, _) | (6 | 8 | 12, true) => Source::Other,
        _ => return None,
    })
}

/// Builds a raw record as the driver lays it out.
#[cfg(test)]
pub fn record(caps: u32, data2: u64, data3: u64, address: u64) -> Vec<u8> {
    [&caps.to_le_bytes()[..], [0, 0, 0, data2, data3, address].map(u64::to_le_bytes).as_flattened()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source_and_latency(model: u32, caps: u32, data2: u64, data3: u64) -> (Option<Source>, Option<u32>) {
        let cpu = CpuId { vendor: "AuthenticAMD".into(), family: 0x19, model };
        let fields =
            crate::decode::Fields { ibs: Some(&record(caps, data2, data3, 64)), ..Default::default() };
        let access = crate::decode::access(&fields, &cpu).unwrap();
        (access.source, access.latency)
    }

    #[test]
    fn registers_from_real_machines() {
        assert_eq!(
            source_and_latency(0x11, 0xbff, 0x23, 0x0000_01dc_14d7_00a1),
            (Some(Source::Dram), Some(476))
        );
        assert_eq!(source_and_latency(0x11, 0xbff, 0x13, 0x3196_0092), (None, None));
        assert_eq!(source_and_latency(0x11, 0xbff, 0x02, 0x00c6_0002), (Some(Source::L1), None));
    }

    #[test]
    fn milan_ignores_a_stale_source_and_cannot_tell_its_l3_from_a_neighbours() {
        assert_eq!(
            source_and_latency(0x01, 0x3ff, 0x23, 0x0000_01dc_14d7_00a1),
            (Some(Source::Lfb), Some(476))
        );
        let load = 0x50_0012_0081;
        assert_eq!(
            [source_and_latency(0x01, 0x3ff, 2, load).0, source_and_latency(0x11, 0xbff, 2, load).0],
            [Source::L3OrCcx, Source::OtherCcx].map(Some)
        );
        assert_eq!(
            [source_and_latency(0x11, 0xbff, 0x13, load).0, source_and_latency(0x11, 0xbff, 0x40, load).0],
            [Source::FarDram, Source::Other].map(Some)
        );
    }
}
