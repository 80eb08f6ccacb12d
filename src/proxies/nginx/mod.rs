//! NGINX. `bpf/proxies/nginx.h` finds the request that one of its stacks is serving.

pub mod layout;

use super::Known;
use super::site::{Route, Site, Status};
use crate::profiles::{Probe, RouteSource, StatusSource};
use crate::target::Binary;
use anyhow::{Context, Result, ensure};

pub struct Nginx;

impl Known for Nginx {
    fn complete(&self, site: &mut Site, probe: &Probe) -> Result<()> {
        if probe.status == Some(StatusSource::Nginx) {
            site.status = layout::status_offset(&site.binary).map(Status::Field);
        }
        let path = match probe.route_to_read() {
            Some(RouteSource::NginxVariable(variable)) => offset_of(&site.binary, variable)?,
            Some(&RouteSource::Arg0String(offset)) if site.symbol.starts_with("ngx_") => {
                checked(&site.binary, offset)?
            }
            _ => return Ok(()),
        };
        site.route = Some(Route::Fields(layout::request_fields(&site.binary, path)));
        site.route_is_on_stack = true;
        Ok(())
    }
}

fn offset_of(binary: &Binary, variable: &str) -> Result<u32> {
    layout::variable_offset(binary, variable).with_context(|| {
        let name = &binary.name;
        format!("can't find where {name} keeps ${variable}; give its offset in a proxy profile, as route = {{ arg0-string = OFFSET }}")
    })
}

/// The path's offset as a profile gives it, unless the binary's own table of variables says otherwise.
fn checked(binary: &Binary, offset: u32) -> Result<u32> {
    let known: Vec<u32> = ["uri", "request_uri"]
        .iter()
        .filter_map(|variable| layout::variable_offset(binary, variable))
        .collect();
    ensure!(
        known.is_empty() || known.contains(&offset),
        "the profile puts the path at offset {offset}, and {}'s own code puts it at {}; correct the profile",
        binary.name,
        known[0]
    );
    Ok(offset)
}
