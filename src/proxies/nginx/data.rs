//! Recognises NGINX's pools and shared zones by their own headers, which needs no symbols.

use crate::model::DataKind;
use crate::target::heap::Block;
use crate::target::{Mapping, Memory};
use std::ffi::CStr;

/// The 8-byte words that are read of `ngx_slab_pool_t`, which starts each zone. The struct's size differs
/// between versions, and is less than this.
const SLAB_HEADER_WORDS: usize = 32;
/// The most that is read of a zone's description. A round figure, far above a usual name's length. A zone
/// with a longer description goes unnamed.
const MAX_DESCRIPTION_BYTES: u64 = 256;

/// Each block of a pool starts with the address of its first free byte, and then that of its end.
pub fn pool(block: &Block, memory: &Memory) -> Option<DataKind> {
    /// `malloc` may round a block up by less than this.
    const MAX_SLACK_BYTES: u64 = 64;
    let [free, end] = memory.words(block.addresses.start)?;
    let ends_with_block = block.addresses.end.checked_sub(end)? < MAX_SLACK_BYTES;
    (ends_with_block && free > block.addresses.start && free <= end).then_some(DataKind::Pools)
}

/// Names a zone. Its header points to the text that NGINX adds to log messages, such as
/// ` in limit_req zone "one"`.
pub fn zone(mapping: &Mapping, memory: &Memory) -> Option<DataKind> {
    let name_at = |address: u64| {
        let text = memory.read(address, MAX_DESCRIPTION_BYTES.min(mapping.end - address))?;
        let description = CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy();
        Some(description.strip_prefix(" in ")?.strip_suffix('"')?.split_once('"')?.1.to_owned())
    };
    let header: [u64; SLAB_HEADER_WORDS] = memory.words(mapping.start)?;
    let mut pointers = header.into_iter().filter(|word| (mapping.start..mapping.end).contains(word));
    pointers.find_map(name_at).map(DataKind::Zone)
}
