//! Reads from an NGINX binary where it keeps a request's fields. The offsets change with its version and its
//! configure flags.

use crate::proxies::site::RequestFields;
use crate::target::relocated::Relocated;
use crate::target::{Binary, ElfAddress};
use iced_x86::{Decoder, DecoderOptions, Register};

/// A generous bound on the size of `ngx_http_request_t`. A larger number is not an offset of a field.
const MAX_REQUEST_BYTES: u64 = 4096;

/// The offset in `ngx_http_request_t` of the field behind a variable such as `$uri`.
pub fn variable_offset(binary: &Binary, name: &str) -> Option<u32> {
    read_variable_entry(binary, name, |_, offset| {
        (1..MAX_REQUEST_BYTES).contains(&offset).then_some(offset as u32)
    })
}

/// Finds the offsets of the request's host, method and protocol, given the offset of its path.
pub fn request_fields(binary: &Binary, path: u32) -> RequestFields {
    /// The size of `ngx_str_t`: a length and a pointer.
    const STRING_BYTES: u32 = 16;
    let protocol = variable_offset(binary, "server_protocol");
    // `$host` has a getter, which starts by reading `headers_in.server`.
    let host = read_variable_entry(binary, "host", |getter, _| {
        request_fields_read_by(binary, getter)?.next().map(|offset| offset as u32)
    });
    // The method's name is the field before the protocol.
    RequestFields {
        path,
        raw_path: variable_offset(binary, "request_uri")
            .filter(|_| variable_offset(binary, "uri") == Some(path)),
        host,
        method: protocol.and_then(|offset| offset.checked_sub(STRING_BYTES)),
        protocol,
    }
}

/// The offsets of the 8-byte fields that a getter's first instructions access, in order, on x86-64.
fn request_fields_read_by(binary: &Binary, function: ElfAddress) -> Option<impl Iterator<Item = u64>> {
    /// A request's first bytes hold its connection, its pool and the like, but none of the wanted fields.
    const FIRST_FIELDS_BYTES: u64 = 256;
    /// How much of the getter is decoded. Too much would run on into the next function.
    const CODE_BYTES: u64 = 160;
    binary.is_x86().then_some(())?;
    let code = Decoder::new(64, binary.read(function, CODE_BYTES)?, DecoderOptions::NONE).into_iter();
    let fields = code.filter(|instruction| {
        instruction.memory_size().size() == 8
            && instruction.memory_base().is_gpr64()
            && instruction.memory_base() != Register::RSP
    });
    Some(
        fields
            .map(|instruction| instruction.memory_displacement64())
            .filter(|offset| (FIRST_FIELDS_BYTES..MAX_REQUEST_BYTES).contains(offset)),
    )
}

/// The offset of `headers_out.status`, on x86-64.
///
/// `$status` has a getter of its own. After the request's pool, the getter reads `err_status` and then the
/// status, which has a lower offset than `err_status`.
pub fn status_offset(binary: &Binary) -> Option<u32> {
    read_variable_entry(binary, "status", |getter, _| {
        let mut offsets = request_fields_read_by(binary, getter)?;
        let error_status = offsets.next()?;
        offsets.find(|&offset| offset < error_status).map(|offset| offset as u32)
    })
}

/// Finds a variable in NGINX's table of variables, which survives stripping. An entry is the name's length
/// and address, a setter, a getter, and the getter's argument. `read` is given the last two.
fn read_variable_entry(
    binary: &Binary,
    name: &str,
    read: impl Fn(ElfAddress, u64) -> Option<u32>,
) -> Option<u32> {
    let (data, name_with_nul) = (Relocated::of(binary), [name.as_bytes(), b"\0"].concat());
    let offset_in = |entry: u64| {
        (data.word(entry)? == name.len() as u64).then_some(())?;
        let [_, text, _, getter, argument] = data.words(entry)?;
        let name_matches = binary.read(ElfAddress(text), name_with_nul.len() as u64)? == name_with_nul;
        (name_matches && getter != 0).then(|| read(ElfAddress(getter), argument))?
    };
    data.addresses_in(".data").find_map(offset_in)
}
