//! Supports Pingora: reads from its machine code where it keeps an HTTP/2 request's path, since the Rust
//! compiler chooses the layout afresh for each build.

use super::ProgramSupport;
use super::site::{Route, Site};
use crate::profiles::{Probe, RouteSource};
use crate::target::Binary;
use crate::target::functions::copies_of;
use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, Mnemonic, Register};

pub struct Pingora;

impl ProgramSupport for Pingora {
    fn fill_in_offsets(&self, site: &mut Site, probe: &Probe) -> Result<()> {
        if probe.route_to_read() == Some(&RouteSource::PingoraHeader) {
            let name = &site.binary.name;
            let offsets = uri_slices(&site.binary).with_context(|| {
                format!("HTTP/2 requests are not measured, because {name} does not show where it keeps their paths; add the USDT marks")
            })?;
            site.route = Some(Route::UriSlices(offsets));
        }
        Ok(())
    }
}

/// The offsets in `RequestHeader` of the URI's path and of its authority, in either order, on x86-64.
///
/// `raw_path` reads three slices from `self`: first a copy that is kept only for unusual paths, and then the
/// two that are wanted.
fn uri_slices(binary: &Binary) -> Option<[u32; 2]> {
    binary.is_x86().then_some(())?;
    let names = ["pingora_http::RequestHeader::raw_path".into()];
    let (address, function) = copies_of(binary, &names).pop_first()?;
    let code = Decoder::new(64, binary.read(address, function.size)?, DecoderOptions::NONE).into_iter();
    let loads = code.filter(|instruction| {
        instruction.mnemonic() == Mnemonic::Mov
            && instruction.memory_base() == Register::RDI
            && instruction.memory_size().size() == 8
    });
    let offsets: Vec<u32> = loads.map(|instruction| instruction.memory_displacement32()).take(16).collect();
    // A slice shows as two loads: its pointer, and its length 8 bytes later.
    let pointers: Vec<u32> =
        offsets.iter().copied().filter(|offset| offsets.contains(&offset.wrapping_add(8))).collect();
    pointers.get(1..)?.try_into().ok()
}
