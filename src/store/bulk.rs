//! Guards against decompression bombs. It estimates the memory that each chunk of a recording file will take
//! once decoded, so that a small file that would fill memory is refused before it is decoded.

use rmp::Marker;

/// The memory that any file may take once decoded, however small it is. The value exceeds the 64 MiB limit on
/// one chunk, and is still harmless to allocate.
const BASE_ALLOWANCE_BYTES: u64 = 96 << 20;
/// The further memory allowed for each compressed byte. A busy recording needs under 100, so the margin is
/// tenfold.
const ALLOWANCE_PER_FILE_BYTE: u64 = 1000;
/// A shorter string is charged as a `String` that is kept. The value is a judgement: few fields have so short
/// a name, and a higher one would overcharge real recordings for their field names.
const MIN_FIELD_NAME_BYTES: u8 = 3;
/// A map or array with more entries is charged as a large struct, such as `Window` or `Meta`. The value is a
/// judgement: a lower one would overcharge the many small structs of a real recording.
const MAX_SMALL_STRUCT_FIELDS: u8 = 12;
/// The environment variable that lifts the limit.
pub const TRUST_ENV_VAR: &str = "CACHELENS_TRUST";

/// The bytes of memory that the rest of a file may take, or `None` if there is no limit.
pub struct MemoryBudget(Option<u64>);

impl MemoryBudget {
    pub fn new() -> MemoryBudget {
        MemoryBudget(std::env::var_os(TRUST_ENV_VAR).is_none().then_some(BASE_ALLOWANCE_BYTES))
    }

    /// Charges a decompressed chunk to the budget, and returns false if the budget can't cover it.
    pub fn try_spend(&mut self, compressed_bytes: u64, raw: &[u8]) -> bool {
        let Some(remaining) = &mut self.0 else { return true };
        let allowed = remaining.saturating_add(ALLOWANCE_PER_FILE_BYTE * compressed_bytes);
        allowed.checked_sub(decoded_bytes(raw, allowed)).map(|rest| *remaining = rest).is_some()
    }
}

/// Estimates the memory that this MessagePack takes once decoded, and stops counting just past `limit`. Each
/// value is charged the size of the largest Rust type that it can become, except a short string: a file of
/// nothing but those can take five times the estimate.
fn decoded_bytes(mut raw: &[u8], limit: u64) -> u64 {
    let mut total = raw.len() as u64;
    while let Some((&first, rest)) = raw.split_first().filter(|_| total <= limit) {
        // A long string is a big-endian length of `bytes` bytes and then its data. This gives the size of
        // both.
        let prefixed_length = |bytes: usize| {
            bytes + rest.iter().take(bytes).fold(0, |length, &byte| length << 8 | usize::from(byte))
        };
        let (skipped, cost) = match Marker::from_u8(first) {
            Marker::FixStr(0) => (0, 32),
            // Short strings are mostly the names of fields, which are not kept.
            Marker::FixStr(bytes) => (bytes.into(), if bytes < MIN_FIELD_NAME_BYTES { 56 } else { 8 }),
            Marker::Str8 | Marker::Bin8 => (prefixed_length(1), 56),
            Marker::Str16 | Marker::Bin16 => (prefixed_length(2), 56),
            Marker::Str32 | Marker::Bin32 => (prefixed_length(4), 56),
            Marker::FixMap(fields) | Marker::FixArray(fields) => {
                (0, if fields > MAX_SMALL_STRUCT_FIELDS { 512 } else { 128 })
            }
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
