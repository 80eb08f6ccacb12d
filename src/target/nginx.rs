//! Where NGINX keeps a request's fields, which changes with its version and its configure flags.

use super::Binary;
use object::{Object, ObjectSection};
use std::collections::HashMap;

const MAX_REQUEST_BYTES: u64 = 4096;

/// The offset in `ngx_http_request_t` of the field behind a variable such as `$uri`.
///
/// NGINX's table of variables survives stripping. An entry is the name's length and address, a setter, a getter,
/// and the getter's argument, which for these variables is the offset.
pub fn variable_offset(binary: &Binary, name: &str) -> Option<u32> {
    let elf = binary.elf()?;
    let data = elf.section_by_name(".data")?;
    let relocations = elf.dynamic_relocations().into_iter().flatten();
    let relocated: HashMap<u64, u64> = relocations.map(|(at, to)| (at, to.addend() as u64)).collect();
    let word = |address: u64| match relocated.get(&address) {
        Some(&value) => Some(value),
        None => Some(u64::from_le_bytes(binary.read(address, 8)?.try_into().ok()?)),
    };
    let text = [name.as_bytes(), b"\0"].concat();
    let offset_in = |entry: u64| {
        let field = |index: u64| word(entry.checked_add(index * 8)?);
        let named = field(0)? == name.len() as u64 && binary.read(field(1)?, text.len() as u64)? == text;
        field(4).filter(|offset| named && field(3) != Some(0) && (1..MAX_REQUEST_BYTES).contains(offset))
    };
    let size = data.data().ok()?.len() as u64;
    (data.address()..data.address().checked_add(size)?).step_by(8).find_map(offset_in).map(|at| at as u32)
}
