//! Holds the probe sites that have been chosen for one build of a proxy, each with its entry in BPF's map of sites. A
//! site is an instruction to probe.

use super::probe_cost::ProbeCost;
use super::programs::Programs;
use super::routes::Routes;
use super::{site_encoding, uprobes};
use crate::model::units::nanoseconds;
use crate::model::{Pid, Unsupported};
use crate::proxies::{Build, Method, Site};
use anyhow::Result;
use libbpf_rs::Link;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

pub struct Placement {
    pub build: Rc<Build>,
    pub method: Method,
    /// The index in the map of the first site. The others follow it.
    pub first_index: u32,
    /// Whether another kind of traffic, such as TLS or HTTP/2, would need other sites.
    pub depends_on_traffic: bool,
}

impl Placement {
    fn numbered_sites(&self) -> impl Iterator<Item = (u32, &Site)> {
        (self.first_index..).zip(&self.method.sites)
    }

    pub fn has_sites(&self, sites: &[Site]) -> bool {
        self.method.sites.len() == sites.len()
            && self.method.sites.iter().zip(sites).all(|(own, other)| own.is_at(other))
    }

    /// Writes the sites into the map, with what a hit now costs.
    pub fn write(&self, programs: &Programs, routes: &mut Routes, cost: &ProbeCost) -> Result<()> {
        for (index, site) in self.numbered_sites() {
            uprobes::write_site(
                programs,
                index,
                &site_encoding::encode(site, cost, |name| routes.fixed(programs, name)),
            )?;
            if site.route_is_on_stack {
                programs.stack_route_site().store(index, SeqCst);
            }
        }
        Ok(())
    }

    /// A warning for each function whose probe must be single-stepped.
    pub fn warnings(&self, cost: &ProbeCost) -> impl Iterator<Item = String> {
        let stepped = self.method.sites.iter().filter(|site| site.single_stepped && site.operands.is_none());
        stepped.map(|site| {
            format!(
                "`{}` has no cheap instruction to probe, so each call costs {} more",
                site.symbol,
                nanoseconds(cost.step_ns)
            )
        })
    }

    /// Puts the uprobes into one process.
    pub fn attach(&self, programs: &Programs, pid: Pid) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        for sites in
            Vec::from_iter(self.numbered_sites()).chunk_by(|(_, a), (_, b)| a.binary.id == b.binary.id)
        {
            let places = sites
                .iter()
                .map(|&(index, site)| uprobes::ProbePoint { offset: site.file_offset, site: index });
            let attached = uprobes::attach(
                programs,
                self.method.accounting,
                pid,
                &sites[0].1.binary.path(),
                &Vec::from_iter(places),
            );
            links
                .extend(attached.map_err(|error| {
                    Unsupported::because(format!("can't probe process {pid}: {error:#}"))
                })?);
        }
        Ok(links)
    }
}
