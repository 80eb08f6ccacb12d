//! Keeps the request probes attached to each target process that runs the proxy.
//!
//! The request probes are the uprobes that follow a request from its start to its end. Each instruction that
//! gets one is called a site.

use super::links::Links;
use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use super::records::Plain;
use super::routes::Routes;
use super::uprobes::{self, LinkCloser};
use super::{calibrate, site_encoding};
use crate::model::{Pid, Unsupported};
use crate::profiles::Proxy;
use crate::proxies::{Site, find_sites, has_identifying_text};
use crate::target::Binary;
use anyhow::{Result, anyhow};
use libbpf_rs::MapCore;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

/// A probe site, with its index in the BPF map of sites.
struct RegisteredSite {
    site: Site,
    index: u32,
}

/// The probe sites of one build of the proxy, in order of binary.
type SiteList = Rc<Vec<RegisteredSite>>;

pub struct Probes {
    /// The proxy that the user chose, or else the first of `candidates` to be found.
    pub proxy: Option<Proxy>,
    /// The known proxies to look for. The list is empty if the user chose a proxy.
    candidates: Vec<Proxy>,
    pub cost: ProbeCost,
    /// The result of each search for sites, keyed by the ids of the binaries that were searched.
    site_lists: HashMap<Vec<u32>, Result<SiteList, String>>,
    /// The number of entries used in the BPF map of sites, including those of the calibration.
    sites_used: u32,
    /// The sites of each process that runs the proxy.
    workers: HashMap<Pid, SiteList>,
    pub links: Links,
    /// Warnings for the user, which are stored with the recording.
    pub notes: BTreeSet<String>,
}

impl Probes {
    pub fn new(proxy: Option<Proxy>, known: &[Proxy], cost: ProbeCost, closer: LinkCloser) -> Probes {
        let candidates = if proxy.is_some() { Vec::new() } else { known.into() };

        Probes {
            proxy,
            candidates,
            cost,
            site_lists: HashMap::new(),
            sites_used: calibrate::SITES,
            workers: HashMap::new(),
            links: Links::new(closer),
            notes: BTreeSet::new(),
        }
    }

    pub fn is_chosen_by_user(&self) -> bool {
        self.candidates.is_empty()
    }

    pub fn processes(&self) -> impl Iterator<Item = Pid> {
        self.workers.keys().copied()
    }

    /// Looks for the proxy's sites in a process's `binaries`, of which the first is its executable. Returns
    /// `None` if the process runs the proxy, and otherwise the reason that it does not.
    pub fn identify(
        &mut self,
        programs: &Programs,
        routes: &mut Routes,
        pid: Pid,
        binaries: &[Rc<Binary>],
    ) -> Result<Option<String>> {
        let is_proxy_library =
            |binary: &Binary| self.candidates.iter().any(|proxy| proxy.libraries.contains(&binary.name));
        let searched = binaries.iter().enumerate().filter(|(position, binary)| {
            self.is_chosen_by_user() || *position == 0 || is_proxy_library(binary)
        });
        let binaries = &searched.map(|(_, binary)| binary.clone()).collect::<Vec<_>>();
        let key: Vec<u32> = binaries.iter().map(|binary| binary.id).collect();
        if !self.site_lists.contains_key(&key) {
            let site_list = match self.find(binaries) {
                Ok(sites) => Ok(self.register(programs, routes, sites)?),
                Err(error) => Err(format!("{error:#}")),
            };
            self.site_lists.insert(key.clone(), site_list);
        }
        let found = self.site_lists[&key].clone();
        let unchanged =
            |site_list: &SiteList| self.workers.get(&pid).is_some_and(|known| Rc::ptr_eq(known, site_list));
        if !found.as_ref().is_ok_and(unchanged) {
            self.forget(pid);
            self.workers.extend(found.iter().map(|site_list| (pid, site_list.clone())));
        }
        Ok(found.err())
    }

    /// Attaches the probes to a process, unless the process does not run the proxy or is probed already.
    pub fn attach(&mut self, programs: &Programs, pid: Pid) -> Result<()> {
        let Some(site_list) = self.workers.get(&pid).filter(|_| !self.links.has(pid)) else {
            return Ok(());
        };
        let mut links = Vec::new();
        for sites in site_list.chunk_by(|a, b| a.site.binary.id == b.site.binary.id) {
            let places: Vec<_> = sites
                .iter()
                .map(|entry| uprobes::ProbePoint { offset: entry.site.file_offset, site: entry.index })
                .collect();
            let attached = uprobes::attach(programs, pid, &sites[0].site.binary.path(), &places);
            links
                .extend(attached.map_err(|error| {
                    Unsupported::because(format!("can't probe process {pid}: {error:#}"))
                })?);
        }
        self.links.insert(pid, links);
        Ok(())
    }

    pub fn forget(&mut self, pid: Pid) {
        self.workers.remove(&pid);
        self.links.close(pid);
    }

    /// Finds the sites of the recording's proxy. If no proxy is chosen yet, the first candidate whose sites
    /// are found is chosen.
    fn find(&mut self, binaries: &[Rc<Binary>]) -> Result<Vec<Site>> {
        let mut found =
            self.proxy.as_ref().map_or(Err(anyhow!("no known proxy")), |proxy| find_sites(proxy, binaries));
        let mut warnings = Vec::new();
        for candidate in &self.candidates {
            let (program, title) = (&binaries[0].name, &candidate.title);
            if found.is_ok() {
                break;
            }
            match (find_sites(candidate, binaries), &self.proxy) {
                (Ok(sites), None) => (found, self.proxy) = (Ok(sites), Some(candidate.clone())),
                (Ok(_), Some(_)) => warnings.push(format!("{program} is {title}, and a recording probes one proxy; record it separately")),
                (Err(error), _) if has_identifying_text(candidate, &binaries[0]) => {
                    warnings.push(format!("{program} looks like {title}, but has no requests measured: {error}. USDT marks would survive any build"))
                }
                _ => {}
            }
        }
        self.notes.extend(found.as_ref().map_or(warnings, |found| found.notes.clone()));
        found.map(|found| found.sites)
    }

    /// Whether any site reads the HTTP status of a response.
    pub fn reads_status(&self) -> bool {
        self.workers.values().flat_map(|site_list| site_list.iter()).any(|entry| entry.site.status.is_some())
    }

    /// Writes the sites into the BPF map of sites, unless the same ones are there already.
    fn register(&mut self, programs: &Programs, routes: &mut Routes, sites: Vec<Site>) -> Result<SiteList> {
        let places = |sites: &mut dyn Iterator<Item = &Site>| {
            sites.map(|s| (s.binary.id, s.file_offset)).collect::<Vec<_>>()
        };
        let same = |site_list: &&SiteList| {
            places(&mut site_list.iter().map(|entry| &entry.site)) == places(&mut sites.iter())
        };
        if let Some(known) = self.site_lists.values().flatten().find(same) {
            return Ok(known.clone());
        }
        let mut site_list = Vec::new();
        for site in sites {
            if site.route_is_on_stack {
                programs.stack_route_site().store(self.sites_used, std::sync::atomic::Ordering::SeqCst);
            }
            if site.single_stepped {
                let cost = crate::model::units::nanoseconds(self.cost.step_ns);
                self.notes.insert(format!(
                    "`{}` has no cheap instruction to probe, so each call costs {cost} more",
                    site.symbol
                ));
            }
            let encoded = site_encoding::encode(&site, &self.cost, |name| routes.fixed(programs, name));
            uprobes::write_site(programs, self.sites_used, &encoded)?;
            site_list.push(RegisteredSite { site, index: self.sites_used });
            self.sites_used += 1;
        }
        Ok(Rc::new(site_list))
    }
}

/// Removes and returns the in-flight requests of the processes for which `should_abandon` is true.
pub fn abandon_requests(programs: &Programs, should_abandon: impl Fn(Pid) -> bool) -> Vec<types::request> {
    let table = &programs.skeleton.maps.cl_requests;
    let keys = table.keys().take(table.max_entries() as usize);
    let keys: Vec<_> =
        keys.filter(|key| should_abandon(Pid(types::request_key::from_bytes(key).pid))).collect();
    keys.iter().filter_map(|key| Some(Plain::from_bytes(&table.lookup_and_delete(key).ok()??))).collect()
}
