//! Supports NGINX: completes each site, or probed instruction, with the offsets at which this build keeps a
//! request's path and status. `bpf/proxies/nginx.h` uses the same offsets to find a sampled stack's request.

mod data;
mod inlined;
pub mod layout;
mod sockets;

use super::site::{Route, Site, Status};
use super::{ProgramSupport, Traffic};
use crate::model::DataKind;
use crate::profiles::{Probe, RouteSource, StatusSource};
use crate::target::functions::{Function, copies_of};
use crate::target::heap::Block;
use crate::target::{Binary, Mapping, Memory};
use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};
use std::ops::Range;
use std::rc::Rc;

pub struct Nginx;

/// The first function with one of these names.
fn function<'n>(binary: &Binary, names: &'n [String]) -> Option<Function<'n>> {
    copies_of(binary, names).into_values().next()
}

/// The offsets of the event loop's function from the start of the executable's code.
fn event_loop(binary: &Binary) -> Option<Range<u32>> {
    let names = ["ngx_process_events_and_timers".into()];
    let function = function(binary, &names)?;
    let start = u32::try_from(function.address.0.checked_sub(binary.code_start()?.0)?).ok()?;
    Some(start..start.checked_add(function.size.try_into().ok()?)?)
}

impl ProgramSupport for Nginx {
    fn further_sites(&self, binary: &Rc<Binary>, probe: &Probe) -> Result<Vec<Site>> {
        inlined::sites(binary, probe)
    }

    fn has_own_follower(&self, executable: &Binary) -> bool {
        let symbols = executable.elf().and_then(|elf| elf.section_by_name(".dynstr")?.data().ok());
        symbols.is_some_and(|names| memchr::memmem::find(names, b"\0ngx_http_process_request\0").is_some())
    }

    fn fill_in_offsets(&self, site: &mut Site, probe: &Probe) -> Result<()> {
        if probe.status == Some(StatusSource::Nginx) {
            site.status = layout::status_offset(&site.binary).map(Status::Field);
        }
        let path = match probe.route_to_read() {
            Some(RouteSource::NginxVariable(variable)) => required_variable_offset(&site.binary, variable)?,
            Some(&RouteSource::Arg0String(offset)) if site.symbol.starts_with("ngx_") => {
                checked_path_offset(&site.binary, offset)?
            }
            _ => return Ok(()),
        };
        site.route = Some(Route::Fields(layout::request_fields(&site.binary, path)));
        site.route_is_on_stack = true;
        site.event_loop = event_loop(&site.binary).unwrap_or_default();
        Ok(())
    }

    fn socket_sites(&self, sites: &[Site], _: Traffic) -> Option<Vec<Site>> {
        sockets::sites(sites)
    }

    fn kind_of_block(&self, block: &Block, memory: &Memory) -> Option<DataKind> {
        data::pool(block, memory)
    }

    fn kind_of_shared_memory(&self, mapping: &Mapping, memory: &Memory) -> Option<DataKind> {
        data::zone(mapping, memory)
    }
}

fn required_variable_offset(binary: &Binary, variable: &str) -> Result<u32> {
    layout::variable_offset(binary, variable).with_context(|| {
        let name = &binary.name;
        format!("can't find where {name} keeps ${variable}; give its offset in a proxy profile, as route = {{ arg0-string = OFFSET }}")
    })
}

/// Returns the path's offset as a profile gives it, or fails if the binary's table of variables disagrees.
fn checked_path_offset(binary: &Binary, offset: u32) -> Result<u32> {
    let path_offsets: Vec<u32> = ["uri", "request_uri"]
        .iter()
        .filter_map(|variable| layout::variable_offset(binary, variable))
        .collect();
    ensure!(
        path_offsets.is_empty() || path_offsets.contains(&offset),
        "the profile puts the path at offset {offset}, and {}'s own code puts it at {}; correct the profile",
        binary.name,
        path_offsets[0]
    );
    Ok(offset)
}
