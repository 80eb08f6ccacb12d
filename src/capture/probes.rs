//! Keeps the request probes attached to each target process that runs the proxy.

use super::calibrate;
use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use super::records::Plain;
use super::routes::Routes;
use super::uprobes::{self, Closer};
use crate::model::Unsupported;
use crate::profiles::{Action, Key, Proxy};
use crate::proxies::{Operand, Place, Route, Site, Status, find_sites, is_marked};
use crate::target::Binary;
use anyhow::{Result, anyhow};
use libbpf_rs::{Link, MapCore};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use types::{action, key_source, operand_kind, route_source, status_source};

/// The probe sites of one build of the proxy, each with its index in the kernel's table.
type Layout = Rc<Vec<(Site, u32)>>;

pub struct Probes {
    /// The proxy that the user chose, or else the first of `candidates` to be found.
    pub proxy: Option<Proxy>,
    candidates: Vec<Proxy>,
    pub cost: ProbeCost,
    /// What each search for sites found, by the ids of the binaries that it searched.
    layouts: HashMap<Vec<u32>, Result<Layout, String>>,
    sites_used: u32,
    /// The processes that run the proxy, with their links while they are probed.
    known: HashMap<u32, (Layout, Vec<Link>)>,
    closer: Closer,
    pub notes: BTreeSet<String>,
}

impl Probes {
    pub fn new(proxy: Option<Proxy>, known: &[Proxy], cost: ProbeCost, closer: Closer) -> Probes {
        let candidates = if proxy.is_some() { Vec::new() } else { known.into() };
        let (layouts, known_processes, notes) = Default::default();
        Probes {
            proxy,
            candidates,
            cost,
            layouts,
            sites_used: calibrate::SITES,
            known: known_processes,
            closer,
            notes,
        }
    }

    pub fn is_chosen_by_user(&self) -> bool {
        self.candidates.is_empty()
    }

    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.known.keys().copied()
    }

    /// Looks for the proxy in a process, and says why the process is not it, if it isn't. `binaries` starts with its
    /// executable.
    pub fn identify(
        &mut self,
        programs: &Programs,
        routes: &mut Routes,
        pid: u32,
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
            |layout: &Layout| self.known.get(&pid).is_some_and(|(current, _)| Rc::ptr_eq(current, layout));
        if !found.as_ref().is_ok_and(unchanged) {
            self.forget(pid);
            self.known.extend(found.iter().map(|layout| (pid, (layout.clone(), Vec::new()))));
        }
        Ok(found.err())
    }

    /// Probes a process. It does nothing to one that is not the proxy, or is probed already.
    pub fn attach(&mut self, programs: &Programs, pid: u32) -> Result<()> {
        let Some((layout, links)) = self.known.get_mut(&pid).filter(|known| known.1.is_empty()) else {
            return Ok(());
        };
        let attach = |sites: &[(Site, u32)]| {
            let places: Vec<_> = sites.iter().map(|(site, index)| (site.file_offset, *index)).collect();
            uprobes::attach(programs, pid, &sites[0].0.binary.path(), &places)
        };
        let attached: Result<Vec<_>, _> =
            layout.chunk_by(|a, b| a.0.binary.id == b.0.binary.id).map(attach).collect();
        links.extend(
            attached
                .map_err(|error| Unsupported::because(format!("can't probe process {pid}: {error:#}")))?
                .into_iter()
                .flatten(),
        );
        Ok(())
    }

    pub fn forget(&mut self, pid: u32) {
        if let Some((_, links)) = self.known.remove(&pid) {
            self.closer.close(links);
        }
    }

    pub fn detach_all(&mut self) {
        self.known.values_mut().for_each(|(_, links)| self.closer.close(std::mem::take(links)));
    }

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
        self.notes.extend(found.as_ref().map_or(doubts, |found| found.1.clone()));
        found.map(|found| found.0)
    }

    pub fn reads_status(&self) -> bool {
        self.known.values().flat_map(|known| known.0.iter()).any(|(site, _)| site.status.is_some())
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
            uprobes::write_site(programs, self.sites_used, &self.describe(programs, routes, &site))?;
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
            Key::Suspended => (key_source::KEY_SUSPENDED, 0),
            Key::Arg1 => (key_source::KEY_ARG1, 0),
            Key::Arg0Field(offset) => (key_source::KEY_ARG0_FIELD, offset),
        };
        let (status, status_offset) = match site.status {
            Some(Status::Field(offset)) => (status_source::STATUS_ARG0_FIELD, offset),
            Some(Status::SecondArgument) => (status_source::STATUS_ARG1, 0),
            None => (status_source::STATUS_NONE, 0),
        };
        let (route, [route_offset, host_offset, method_offset, protocol_offset]) = match &site.route {
            None => (route_source::ROUTE_FIXED, [0; 4]),
            Some(Route::Named(name)) => (route_source::ROUTE_FIXED, [routes.fixed(programs, name), 0, 0, 0]),
            Some(Route::Fields(fields)) => (
                route_source::ROUTE_COUNTED_STRING,
                [Some(fields.path), fields.host, fields.method, fields.protocol]
                    .map(Option::unwrap_or_default),
            ),
            Some(Route::UriSlices([a, b])) => (route_source::ROUTE_URI_SLICES, [*a, *b, 0, 0]),
            Some(Route::RequestLine) => (route_source::ROUTE_REQUEST_LINE, [0; 4]),
            Some(Route::Arguments) => (route_source::ROUTE_ARGUMENTS, [0; 4]),
        };
        types::site {
            actions: site.actions.iter().fold(0, |bits, &wanted| bits | bit(wanted).0),
            key_source: key.0,
            key_offset,
            route_source: route.0,
            route_offset,
            host_offset,
            method_offset,
            protocol_offset,
            status_source: status.0,
            status_offset,
            is_mark: site.operands.is_some().into(),
            pad: 0,
            operands: std::array::from_fn(|at| {
                site.operands.iter().flatten().nth(at).map(operand).unwrap_or_default()
            }),
            cost_ns: self.cost.hit_ns.round() as u32,
            step_ns: if site.single_stepped { self.cost.step_ns.round() as u32 } else { 0 },
        }
    }
}

fn operand(found: &Operand) -> types::operand {
    let (kind, register, value) = match found.place {
        Place::Constant(value) => (operand_kind::OPERAND_CONSTANT, 0, value),
        Place::Register(register) => (operand_kind::OPERAND_REGISTER, register, 0),
        Place::Memory(register, offset) => (operand_kind::OPERAND_MEMORY, register, offset),
    };
    types::operand {
        kind: kind.0,
        register_offset: 8 * register,
        unused_bits: 64 - 8 * u16::from(found.bytes),
        value,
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
        Action::EnterShared => action::ACTION_ENTER_SHARED,
        Action::LeaveShared => action::ACTION_LEAVE_SHARED,
        Action::Accept => action::ACTION_ACCEPT,
        Action::Spawn => action::ACTION_SPAWN,
    }
}

/// Takes the open requests of the processes that `gone` picks out of the kernel's table.
pub fn abandon_requests(programs: &Programs, gone: impl Fn(u32) -> bool) -> Vec<types::request> {
    let table = &programs.skeleton.maps.cl_requests;
    let keys = table.keys().take(table.max_entries() as usize);
    let keys: Vec<_> = keys.filter(|key| gone(types::request_key::from_bytes(key).pid)).collect();
    keys.iter().filter_map(|key| Some(Plain::from_bytes(&table.lookup_and_delete(key).ok()??))).collect()
}
