//! Where NGINX keeps a request's fields, which changes with its version and its configure flags.

use crate::proxies::site::RequestFields;
use crate::target::{Binary, ElfAddress};
use iced_x86::{Decoder, DecoderOptions, Register};
use object::{Object, ObjectSection};
use std::collections::HashMap;

const MAX_REQUEST_BYTES: u64 = 4096;

/// The offset in `ngx_http_request_t` of the field behind a variable such as `$uri`.
pub fn variable_offset(binary: &Binary, name: &str) -> Option<u32> {
    variable(binary, name, |_, offset| (1..MAX_REQUEST_BYTES).contains(&offset).then_some(offset as u32))
}

/// The request's other strings, beside the path at this offset.
pub fn request_fields(binary: &Binary, path: u32) -> RequestFields {
    const STRING_BYTES: u32 = 16;
    let protocol = variable_offset(binary, "server_protocol");
    // `$host` has a getter, which starts by reading `headers_in.server`.
    let host = variable(binary, "host", |getter, _| {
        request_fields_read_by(binary, getter)?.next().map(|offset| offset as u32)
    });
    // The method's name is the field before the protocol.
    RequestFields {
        path,
        host,
        method: protocol.and_then(|offset| offset.checked_sub(STRING_BYTES)),
        protocol,
    }
}

/// The offsets of the words that a function reads first, on x86-64.
fn request_fields_read_by(binary: &Binary, function: ElfAddress) -> Option<impl Iterator<Item = u64>> {
    /// A request's first bytes hold its connection, its pool and the like, and none of the fields that are wanted.
    const FIRST_FIELDS_BYTES: u64 = 256;
    const CODE_BYTES: u64 = 160;
    binary.is_x86().then_some(())?;
    let code = Decoder::new(64, binary.read(function, CODE_BYTES)?, DecoderOptions::NONE).into_iter();
    let fields = code.filter(|at| {
        at.memory_size().size() == 8 && at.memory_base().is_gpr64() && at.memory_base() != Register::RSP
    });
    Some(
        fields
            .map(|at| at.memory_displacement64())
            .filter(|offset| (FIRST_FIELDS_BYTES..MAX_REQUEST_BYTES).contains(offset)),
    )
}

/// The offset of `headers_out.status`, on x86-64.
///
/// `$status` has a getter of its own. Past the pool, it reads `err_status` and then the status, which lies before that.
pub fn status_offset(binary: &Binary) -> Option<u32> {
    variable(binary, "status", |getter, _| {
        let mut offsets = request_fields_read_by(binary, getter)?;
        let error_status = offsets.next()?;
        offsets.find(|&offset| offset < error_status).map(|offset| offset as u32)
    })
}

/// NGINX's table of variables survives stripping. An entry is the name's length and address, a setter, a getter,
/// and the getter's argument. `read` gets the last two.
fn variable(binary: &Binary, name: &str, read: impl Fn(ElfAddress, u64) -> Option<u32>) -> Option<u32> {
    let elf = binary.elf()?;
    let data = elf.section_by_name(".data")?;
    let relocations = elf.dynamic_relocations().into_iter().flatten();
    let relocated: HashMap<u64, u64> = relocations.map(|(at, to)| (at, to.addend() as u64)).collect();
    let word = |address: u64| match relocated.get(&address) {
        Some(&value) => Some(value),
        None => Some(u64::from_le_bytes(binary.read(ElfAddress(address), 8)?.try_into().ok()?)),
    };
    let text = [name.as_bytes(), b"\0"].concat();
    let offset_in = |entry: u64| {
        let field = |index: u64| word(entry.checked_add(index * 8)?);
        let named =
            field(0)? == name.len() as u64 && binary.read(ElfAddress(field(1)?), text.len() as u64)? == text;
        read(ElfAddress(field(3).filter(|&getter| named && getter != 0)?), field(4)?)
    };
    let size = data.data().ok()?.len() as u64;
    (data.address()..data.address().checked_add(size)?).step_by(8).find_map(offset_in)
}
