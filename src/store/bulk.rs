//! Refuses a small file that would fill memory, before anything is built from it.

use rmp::Marker;

/// Any file may unpack to this much, and to `FOR_EACH_BYTE` more for each of its bytes. A busy recording needs under
/// 100 for each.
const ALLOWANCE: u64 = 96 << 20;
const FOR_EACH_BYTE: u64 = 1000;
pub const OVERRIDE: &str = "CACHELENS_TRUST";

pub struct Budget(Option<u64>);

impl Budget {
    pub fn new() -> Budget {
        Budget(std::env::var_os(OVERRIDE).is_none().then_some(ALLOWANCE))
    }

    /// Takes a chunk's weight from what is left, and returns false if the chunk is too bulky.
    pub fn admits(&mut self, compressed_bytes: u64, raw: &[u8]) -> bool {
        let Some(left) = &mut self.0 else { return true };
        let allowed = left.saturating_add(FOR_EACH_BYTE * compressed_bytes);
        allowed.checked_sub(weight(raw, allowed)).map(|rest| *left = rest).is_some()
    }
}

/// About the memory that this MessagePack takes once read, or a little over `most`. The costs are of the largest type that each can become.
fn weight(mut raw: &[u8], most: u64) -> u64 {
    let mut total = raw.len() as u64;
    while let Some((&first, rest)) = raw.split_first().filter(|_| total <= most) {
        let length = |bytes: usize| {
            bytes + rest.iter().take(bytes).fold(0, |length, &byte| length << 8 | usize::from(byte))
        };
        let (skipped, cost) = match Marker::from_u8(first) {
            Marker::FixStr(0) => (0, 32),
            // Short strings are mostly the names of fields, which are not kept.
            Marker::FixStr(bytes) => (bytes.into(), if bytes < 3 { 56 } else { 8 }),
            Marker::Str8 | Marker::Bin8 => (length(1), 56),
            Marker::Str16 | Marker::Bin16 => (length(2), 56),
            Marker::Str32 | Marker::Bin32 => (length(4), 56),
            Marker::FixMap(fields) | Marker::FixArray(fields) => (0, if fields > 12 { 512 } else { 128 }),
            Marker::Map16 | Marker::Array16 => (2, 512),
            Marker::Map32 | Marker::Array32 => (4, 512),
            Marker::U8 | Marker::I8 => (1, 8),
            Marker::U16 | Marker::I16 => (2, 8),
            Marker::U32 | Marker::I32 | Marker::F32 => (4, 8),
            Marker::U64 | Marker::I64 | Marker::F64 => (8, 8),
            // We write no extension types, and one could hide other values from this count.
            Marker::FixExt1
            | Marker::FixExt2
            | Marker::FixExt4
            | Marker::FixExt8
            | Marker::FixExt16
            | Marker::Ext8
            | Marker::Ext16
            | Marker::Ext32 => return u64::MAX,
            _ => (0, 8),
        };
        total += cost;
        raw = rest.get(skipped..).unwrap_or_default();
    }
    total
}
