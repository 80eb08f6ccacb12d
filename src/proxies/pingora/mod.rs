//! Supports Pingora: reads from its machine code where it keeps a response's status and an HTTP/2 request's
//! path, since the Rust compiler chooses the layout afresh for each build. A site is an instruction to probe.

mod parser;
mod sockets;
mod tasks;
mod tokio;

use super::site::{Route, Site, Status};
use super::{ProgramSupport, TaskSites, Traffic};
use crate::profiles::{Action, Probe, Proxy, RouteSource, StatusSource};
use crate::target::Binary;
use crate::target::functions::copies_of;
use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind, Register};
use std::rc::Rc;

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
        if probe.status == Some(StatusSource::Pingora) {
            let offset = status_offset(&site.binary);
            site.status = if probe.actions == [Action::Respond] {
                let name = &site.binary.name;
                let why = format!(
                    "statuses are not read, because {name} does not show where it keeps them; add the USDT marks"
                );
                Some(Status::Field(offset.context(why)?))
            } else {
                offset.map(|_| Status::Responded)
            };
        }
        Ok(())
    }

    fn socket_sites(&self, sites: &[Site], traffic: Traffic) -> Option<Vec<Site>> {
        sockets::sites(sites, traffic)
    }

    fn task_sites(&self, proxy: &Proxy, executable: &Rc<Binary>) -> Option<TaskSites> {
        Some(tasks::sites(proxy.tasks.as_ref()?, executable))
    }

    fn parser_sites(&self, executable: &Rc<Binary>) -> Vec<Site> {
        parser::sites(executable)
    }
}

/// The offset of the status in `ResponseHeader`, on x86-64. `get_reason_phrase` adds that offset to `self`,
/// to ask the status for its usual phrase.
///
/// Returns `None` too for a build that lacks the function at which HTTP/2 responses are probed, since they
/// would all seem unanswered.
fn status_offset(binary: &Binary) -> Option<u32> {
    let find =
        |name: &str| Some(copies_of(binary, &[name.into()]).pop_first()?).map(|(at, found)| (at, found.size));
    find("pingora_core::protocols::http::v2::server::HttpSession::write_response_header")
        .filter(|_| binary.is_x86())?;
    let (address, size) = find("pingora_http::ResponseHeader::get_reason_phrase")?;
    let mut code = Decoder::new(64, binary.read(address, size)?, DecoderOptions::NONE).into_iter();
    let moves_self = code.find(|instruction| instruction.op0_register() == Register::RDI)?;
    match (moves_self.mnemonic(), moves_self.op1_kind()) {
        (Mnemonic::Add, OpKind::Immediate8to64 | OpKind::Immediate32to64) => {
            moves_self.immediate(1).try_into().ok()
        }
        _ => None,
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
