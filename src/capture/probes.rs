//! Keeps the request probes attached to each target process that runs the proxy.

use super::calibrate::{self, ProbeCost};
use super::programs::{Programs, types};
use super::records::Plain;
use super::routes::Routes;
use super::uprobes::{self, Closer};
use crate::model::Unsupported;
use crate::profiles::{Action, Key, Proxy};
use crate::target::{Binary, Route, Site, find_sites, is_marked};
use anyhow::{Result, anyhow};
use libbpf_rs::{Link, MapCore, MapFlags};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use types::{action, key_source, route_source};

/// One build of the proxy: each site, with its index in the kernel's table.
type Layout = Rc<Vec<(Site, u32)>>;

pub struct Probes {
    /// Chosen by the user, or else the first of `candidates` to be found.
    pub proxy: Option<Proxy>,
    candidates: Vec<Proxy>,
    pub cost: ProbeCost,
    /// By the ids of the binaries searched.
    layouts: HashMap<Vec<u32>, Result<Layout, String>>,
    sites_used: u32,
    attached: HashMap<u32, (Layout, Vec<Link>)>,
    closer: Closer,
    pub notes: BTreeSet<String>,
}

pub enum Attached {
    Yes,
    /// With the reason.
    NotTheProxy(String),
}

impl Probes {
    pub fn new(proxy: Option<Proxy>, known: &[Proxy], cost: ProbeCost, closer: Closer) -> Probes {
        let candidates = if proxy.is_some() { Vec::new() } else { known.into() };
        let (layouts, attached, notes) = Default::default();
        Probes { proxy, candidates, cost, layouts, sites_used: calibrate::SITES, attached, closer, notes }
    }

    pub fn is_chosen_by_user(&self) -> bool {
        self.candidates.is_empty()
    }

    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.attached.keys().copied()
    }

    /// `binaries` starts with the process's executable. Probes that are already right are left as they are.
    pub fn attach(
        &mut self,
        programs: &Programs,
        routes: &mut Routes,
        pid: u32,
        binaries: &[Rc<Binary>],
    ) -> Result<Attached> {
        let binaries = if self.is_chosen_by_user() { binaries } else { &binaries[..1] };
        let key: Vec<u32> = binaries.iter().map(|binary| binary.id).collect();
        if !self.layouts.contains_key(&key) {
            let layout = match self.find(binaries) {
                Ok(sites) => Ok(self.register(programs, routes, sites)?),
                Err(error) => Err(format!("{error:#}")),
            };
            self.layouts.insert(key.clone(), layout);
        }
        let layout = match self.layouts[&key].clone() {
            Ok(layout) => layout,
            Err(why) => {
                self.detach(pid);
                return Ok(Attached::NotTheProxy(why));
            }
        };
        if self.attached.get(&pid).is_some_and(|(current, _)| Rc::ptr_eq(current, &layout)) {
            return Ok(Attached::Yes);
        }
        self.detach(pid);
        let mut links = Vec::new();
        for sites in layout.chunk_by(|a, b| a.0.binary.id == b.0.binary.id) {
            let places: Vec<_> = sites.iter().map(|(site, index)| (site.file_offset, *index)).collect();
            let attached = uprobes::attach(programs, pid, &sites[0].0.binary.path(), &places);
            links.extend(
                attached.map_err(|error| Unsupported(format!("can't probe process {pid}: {error:#}")))?,
            );
        }
        self.attached.insert(pid, (layout, links));
        Ok(Attached::Yes)
    }

    pub fn detach(&mut self, pid: u32) {
        if let Some((_, links)) = self.attached.remove(&pid) {
            self.closer.close(links);
        }
    }

    pub fn detach_all(&mut self) {
        self.attached.drain().for_each(|(_, (_, links))| self.closer.close(links));
    }

    fn find(&mut self, binaries: &[Rc<Binary>]) -> Result<Vec<Site>> {
        let mut found =
            self.proxy.as_ref().map_or(Err(anyhow!("no known proxy")), |proxy| find_sites(proxy, binaries));
        for candidate in &self.candidates {
            let (program, title) = (&binaries[0].name, &candidate.title);
            match (find_sites(candidate, binaries), &self.proxy) {
                (Ok(sites), None) => (found, self.proxy) = (Ok(sites), Some(candidate.clone())),
                (Ok(_), Some(first)) if first.name != candidate.name => {
                    self.notes.insert(format!(
                        "{program} is {title}, and a recording probes one proxy; record it separately"
                    ));
                }
                (Err(error), _) if is_marked(candidate, &binaries[0]) => {
                    self.notes.insert(format!(
                        "{program} looks like {title}, but has no requests measured: {error}"
                    ));
                }
                _ => {}
            }
        }
        found
    }

    fn register(&mut self, programs: &Programs, routes: &mut Routes, sites: Vec<Site>) -> Result<Layout> {
        let places = |sites: &mut dyn Iterator<Item = &Site>| {
            sites.map(|s| (s.binary.id, s.file_offset)).collect::<Vec<_>>()
        };
        let same =
            |layout: &&Layout| places(&mut layout.iter().map(|entry| &entry.0)) == places(&mut sites.iter());
        if let Some(known) = self.layouts.values().flatten().find(same) {
            return Ok(known.clone());
        }
        let mut layout = Vec::new();
        for site in sites {
            if site.single_stepped {
                let cost = crate::model::units::nanoseconds(self.cost.step_ns);
                self.notes.insert(format!(
                    "`{}` has no cheap instruction to probe, so each call costs {cost} more",
                    site.symbol
                ));
            }
            write_site(programs, self.sites_used, &self.describe(programs, routes, &site))?;
            layout.push((site, self.sites_used));
            self.sites_used += 1;
        }
        Ok(Rc::new(layout))
    }

    fn describe(&self, programs: &Programs, routes: &mut Routes, site: &Site) -> types::site {
        let (key, key_offset) = match site.key {
            Key::Current => (key_source::KEY_CURRENT, 0),
            Key::Thread => (key_source::KEY_THREAD, 0),
            Key::Arg0 => (key_source::KEY_ARG0, 0),
            Key::Arg0Field(offset) => (key_source::KEY_ARG0_FIELD, offset),
        };
        let (route, route_offset) = match &site.route {
            None => (route_source::ROUTE_FIXED, 0),
            Some(Route::Named(name)) => (route_source::ROUTE_FIXED, routes.fixed(programs, name)),
            Some(Route::CountedString { offset }) => {
                programs.nginx_uri_offset().store(*offset, std::sync::atomic::Ordering::SeqCst);
                (route_source::ROUTE_COUNTED_STRING, *offset)
            }
            Some(Route::RequestLine) => (route_source::ROUTE_REQUEST_LINE, 0),
        };
        types::site {
            actions: site.actions.iter().fold(0, |bits, &wanted| bits | bit(wanted).0),
            key_source: key.0,
            key_offset,
            route_source: route.0,
            route_offset,
            cost_ns: self.cost.hit_ns.round() as u32,
            step_ns: if site.single_stepped { self.cost.step_ns.round() as u32 } else { 0 },
        }
    }
}

fn bit(wanted: Action) -> action {
    match wanted {
        Action::End => action::ACTION_END,
        Action::Start => action::ACTION_START,
        Action::Resume => action::ACTION_RESUME,
        Action::Suspend => action::ACTION_SUSPEND,
        Action::Poll => action::ACTION_POLL,
        Action::Backdate => action::ACTION_BACKDATE,
        Action::Linger => action::ACTION_LINGER,
        Action::Tentative => action::ACTION_TENTATIVE,
    }
}

pub fn write_site(programs: &Programs, index: u32, site: &types::site) -> Result<()> {
    let table = &programs.skeleton.maps.cl_sites;
    anyhow::ensure!(
        index < table.max_entries(),
        "the functions to probe have over {index} copies; probe others"
    );
    Ok(table.update(&index.to_ne_bytes(), site.as_bytes(), MapFlags::ANY)?)
}

/// Drops the open requests of the processes that `gone` picks, and counts them.
pub fn abandon_requests(programs: &Programs, gone: impl Fn(u32) -> bool) -> u64 {
    let table = &programs.skeleton.maps.cl_requests;
    let keys = table.keys().take(table.max_entries() as usize);
    let keys: Vec<_> = keys.filter(|key| gone(types::request_key::from_bytes(key).pid)).collect();
    keys.iter().filter(|key| table.delete(key).is_ok()).count() as u64
}
