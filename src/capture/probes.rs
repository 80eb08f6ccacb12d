//! Keeps the request probes attached to each target process that runs the proxy.

use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use super::records::Plain;
use super::routes::Routes;
use super::uprobes::{self, Closer};
use super::{calibrate, site_encoding};
use crate::model::{Pid, Unsupported};
use crate::profiles::Proxy;
use crate::proxies::{Site, find_sites, is_marked};
use crate::target::Binary;
use anyhow::{Result, anyhow};
use libbpf_rs::{Link, MapCore};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

/// A probe site, with its index in the kernel's table of sites.
struct Registered {
    site: Site,
    index: u32,
}

/// The probe sites of one build of the proxy, in order of binary.
type Layout = Rc<Vec<Registered>>;

/// A process that runs the proxy.
struct Worker {
    layout: Layout,
    /// It has none while it is not probed.
    links: Vec<Link>,
}

pub struct Probes {
    /// The proxy that the user chose, or else the first of `candidates` to be found.
    pub proxy: Option<Proxy>,
    candidates: Vec<Proxy>,
    pub cost: ProbeCost,
    /// What each search for sites found, by the ids of the binaries that it searched.
    layouts: HashMap<Vec<u32>, Result<Layout, String>>,
    sites_used: u32,
    /// The processes that run the proxy, by their ids.
    workers: HashMap<Pid, Worker>,
    closer: Closer,
    pub notes: BTreeSet<String>,
}

impl Probes {
    pub fn new(proxy: Option<Proxy>, known: &[Proxy], cost: ProbeCost, closer: Closer) -> Probes {
        let candidates = if proxy.is_some() { Vec::new() } else { known.into() };

        Probes {
            proxy,
            candidates,
            cost,
            layouts: HashMap::new(),
            sites_used: calibrate::SITES,
            workers: HashMap::new(),
            closer,
            notes: BTreeSet::new(),
        }
    }

    pub fn is_chosen_by_user(&self) -> bool {
        self.candidates.is_empty()
    }

    pub fn processes(&self) -> impl Iterator<Item = Pid> {
        self.workers.keys().copied()
    }

    /// Looks for the proxy in a process, and says why the process is not it, if it isn't. `binaries` starts with its
    /// executable.
    pub fn identify(
        &mut self,
        programs: &Programs,
        routes: &mut Routes,
        pid: Pid,
        binaries: &[Rc<Binary>],
    ) -> Result<Option<String>> {
        let is_named =
            |binary: &Binary| self.candidates.iter().any(|proxy| proxy.libraries.contains(&binary.name));
        let searched = binaries
            .iter()
            .enumerate()
            .filter(|(at, binary)| self.is_chosen_by_user() || *at == 0 || is_named(binary));
        let binaries = &searched.map(|(_, binary)| binary.clone()).collect::<Vec<_>>();
        let key: Vec<u32> = binaries.iter().map(|binary| binary.id).collect();
        if !self.layouts.contains_key(&key) {
            let layout = match self.find(binaries) {
                Ok(sites) => Ok(self.register(programs, routes, sites)?),
                Err(error) => Err(format!("{error:#}")),
            };
            self.layouts.insert(key.clone(), layout);
        }
        let found = self.layouts[&key].clone();
        let unchanged =
            |layout: &Layout| self.workers.get(&pid).is_some_and(|worker| Rc::ptr_eq(&worker.layout, layout));
        if !found.as_ref().is_ok_and(unchanged) {
            self.forget(pid);
            self.workers.extend(
                found.iter().map(|layout| (pid, Worker { layout: layout.clone(), links: Vec::new() })),
            );
        }
        Ok(found.err())
    }

    /// Probes a process. It does nothing to one that is not the proxy, or is probed already.
    pub fn attach(&mut self, programs: &Programs, pid: Pid) -> Result<()> {
        let Some(worker) = self.workers.get_mut(&pid).filter(|worker| worker.links.is_empty()) else {
            return Ok(());
        };
        let mut links = Vec::new();
        for sites in worker.layout.chunk_by(|a, b| a.site.binary.id == b.site.binary.id) {
            let places: Vec<_> = sites
                .iter()
                .map(|each| uprobes::Place { offset: each.site.file_offset, site: each.index })
                .collect();
            let attached = uprobes::attach(programs, pid, &sites[0].site.binary.path(), &places);
            links
                .extend(attached.map_err(|error| {
                    Unsupported::because(format!("can't probe process {pid}: {error:#}"))
                })?);
        }
        worker.links = links;
        Ok(())
    }

    pub fn forget(&mut self, pid: Pid) {
        if let Some(worker) = self.workers.remove(&pid) {
            self.closer.close(worker.links);
        }
    }

    pub fn detach_all(&mut self) {
        self.workers.values_mut().for_each(|worker| self.closer.close(std::mem::take(&mut worker.links)));
    }

    /// Finds the sites of the recording's proxy. If it has none yet, the first candidate that fits becomes it.
    fn find(&mut self, binaries: &[Rc<Binary>]) -> Result<Vec<Site>> {
        let mut found =
            self.proxy.as_ref().map_or(Err(anyhow!("no known proxy")), |proxy| find_sites(proxy, binaries));
        let mut doubts = Vec::new();
        for candidate in &self.candidates {
            let (program, title) = (&binaries[0].name, &candidate.title);
            if found.is_ok() {
                break;
            }
            match (find_sites(candidate, binaries), &self.proxy) {
                (Ok(sites), None) => (found, self.proxy) = (Ok(sites), Some(candidate.clone())),
                (Ok(_), Some(_)) => doubts.push(format!("{program} is {title}, and a recording probes one proxy; record it separately")),
                (Err(error), _) if is_marked(candidate, &binaries[0]) => {
                    doubts.push(format!("{program} looks like {title}, but has no requests measured: {error}. USDT marks would survive any build"))
                }
                _ => {}
            }
        }
        self.notes.extend(found.as_ref().map_or(doubts, |found| found.notes.clone()));
        found.map(|found| found.sites)
    }

    pub fn reads_status(&self) -> bool {
        self.workers.values().flat_map(|worker| worker.layout.iter()).any(|each| each.site.status.is_some())
    }

    /// Writes the sites into the kernel's table, unless the same ones are there already.
    fn register(&mut self, programs: &Programs, routes: &mut Routes, sites: Vec<Site>) -> Result<Layout> {
        let places = |sites: &mut dyn Iterator<Item = &Site>| {
            sites.map(|s| (s.binary.id, s.file_offset)).collect::<Vec<_>>()
        };
        let same =
            |layout: &&Layout| places(&mut layout.iter().map(|each| &each.site)) == places(&mut sites.iter());
        if let Some(known) = self.layouts.values().flatten().find(same) {
            return Ok(known.clone());
        }
        let mut layout = Vec::new();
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
            layout.push(Registered { site, index: self.sites_used });
            self.sites_used += 1;
        }
        Ok(Rc::new(layout))
    }
}

/// Takes the open requests of the processes that `gone` picks out of the kernel's table.
pub fn abandon_requests(programs: &Programs, gone: impl Fn(Pid) -> bool) -> Vec<types::request> {
    let table = &programs.skeleton.maps.cl_requests;
    let keys = table.keys().take(table.max_entries() as usize);
    let keys: Vec<_> = keys.filter(|key| gone(Pid(types::request_key::from_bytes(key).pid))).collect();
    keys.iter().filter_map(|key| Some(Plain::from_bytes(&table.lookup_and_delete(key).ok()??))).collect()
}
