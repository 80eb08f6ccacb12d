//! Keeps the request probes attached to each target process that runs the proxy.
//!
//! The request probes are the uprobes that follow a request from its start to its end. Each instruction that
//! gets one is called a site. Where requests can be followed at their socket calls, hooks in the kernel take the
//! place of most sites.

use super::links::Links;
use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use super::records::Plain;
use super::routes::Routes;
use super::stall_watch::StallWatch;
use super::uprobes::{self, LinkCloser};
use super::{calibrate, site_encoding};
use crate::model::{Accounting, Pid, Unsupported};
use crate::profiles::Proxy;
use crate::proxies::{Site, Traffic, find_sites, has_identifying_text, socket_sites, task_id_offset};
use crate::target::Binary;
use anyhow::{Result, anyhow};
use libbpf_rs::{MapCore, MapFlags};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

/// A probe site, with its index in the BPF map of sites.
struct RegisteredSite {
    site: Site,
    index: u32,
}

/// How one build of the proxy is probed.
struct Build {
    /// All the sites of the proxy's profile, of which following sockets needs few.
    usual_sites: Vec<Site>,
    /// The probe sites, in order of binary.
    sites: Vec<RegisteredSite>,
    accounting: Accounting,
    /// Where a thread keeps the id of its running async task, in a build that has such tasks.
    task_id_offset: Option<i32>,
}

pub struct Probes {
    /// The proxy that the user chose, or else the first of `candidates` to be found.
    pub proxy: Option<Proxy>,
    /// The known proxies to look for. The list is empty if the user chose a proxy.
    candidates: Vec<Proxy>,
    pub cost: ProbeCost,
    /// The result of each search for sites, keyed by the ids of the binaries that were searched.
    builds: HashMap<Vec<u32>, Result<Rc<Build>, String>>,
    /// The number of entries used in the BPF map of sites, including those of the calibration.
    sites_used: u32,
    /// The build of each process that runs the proxy.
    workers: HashMap<Pid, Rc<Build>>,
    /// The processes whose requests BPF has been told to follow at their socket calls.
    followed: Vec<Pid>,
    /// The hooks that watch for stalls, which stay attached between bursts.
    pub stall_watch: Option<StallWatch>,
    /// The way in which the first build that was found is probed. A later one may still need uprobes.
    pub accounting: Accounting,
    /// The most demanding traffic that the sites of a proxy with async tasks are chosen for.
    traffic: Traffic,
    pub links: Links,
    /// Warnings for the user, which are stored with the recording.
    pub notes: BTreeSet<String>,
}

impl Probes {
    pub fn new(
        proxy: Option<Proxy>,
        known: &[Proxy],
        cost: ProbeCost,
        closer: LinkCloser,
        traffic: Traffic,
    ) -> Probes {
        let candidates = if proxy.is_some() { Vec::new() } else { known.into() };

        Probes {
            proxy,
            candidates,
            cost,
            builds: HashMap::new(),
            followed: Vec::new(),
            stall_watch: None,
            accounting: Accounting::default(),
            traffic,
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
        if !self.builds.contains_key(&key) {
            let build = match self.find(binaries) {
                Ok(sites) => {
                    let offset = programs.load_options.hooks.turns.then(|| task_id_offset(&binaries[0]));
                    Ok(self.register(programs, routes, sites, offset.flatten())?)
                }
                Err(error) => Err(format!("{error:#}")),
            };
            self.builds.insert(key.clone(), build);
        }
        let found = self.builds[&key].clone();
        let unchanged =
            |build: &Rc<Build>| self.workers.get(&pid).is_some_and(|known| Rc::ptr_eq(known, build));
        if !found.as_ref().is_ok_and(unchanged) {
            self.forget(programs, pid);
            self.workers.extend(found.iter().map(|build| (pid, build.clone())));
            self.tell_bpf(programs, pid, false);
            if let Some(watch) = self.stall_watch.as_ref().filter(|_| found.is_ok()) {
                watch.add_process(programs, pid);
            }
        }
        Ok(found.err())
    }

    /// Tells BPF that a process runs the proxy, and whether to follow its requests at their socket calls.
    fn tell_bpf(&self, programs: &Programs, pid: Pid, is_followed: bool) {
        let Some(build) = self.workers.get(&pid) else { return };
        let process = types::proxy_process {
            socket_site: if is_followed { build.sites[0].index } else { 0 },
            task_id_offset: build.task_id_offset.unwrap_or(0),
        };
        let filter = programs.proxy_filter();
        filter[pid.0 as usize % filter.len()].store(1, SeqCst);
        // The map has room for every target process, so the update can't fail.
        let _ = programs.skeleton.maps.cl_proxies.update(&pid.to_key(), process.as_bytes(), MapFlags::ANY);
    }

    /// Attaches the probes to a process, unless the process does not run the proxy or is probed already.
    pub fn attach(&mut self, programs: &Programs, pid: Pid) -> Result<()> {
        let Some(build) = self.workers.get(&pid).filter(|_| !self.links.has(pid)) else {
            return Ok(());
        };
        self.links.ensure_host_wide(|| programs.hook_requests(self.accounting))?;
        let mut links = Vec::new();
        for sites in build.sites.chunk_by(|a, b| a.site.binary.id == b.site.binary.id) {
            let places: Vec<_> = sites
                .iter()
                .map(|entry| uprobes::ProbePoint { offset: entry.site.file_offset, site: entry.index })
                .collect();
            let attached =
                uprobes::attach(programs, build.accounting, pid, &sites[0].site.binary.path(), &places);
            links
                .extend(attached.map_err(|error| {
                    Unsupported::because(format!("can't probe process {pid}: {error:#}"))
                })?);
        }
        self.links.insert(pid, links);
        if build.accounting == Accounting::Sockets {
            self.tell_bpf(programs, pid, true);
            self.followed.push(pid);
        }
        Ok(())
    }

    /// Starts taking the probes out of every process.
    pub fn detach_all(&mut self, programs: &Programs) {
        self.links.close_all();
        std::mem::take(&mut self.followed).into_iter().for_each(|pid| self.tell_bpf(programs, pid, false));
    }

    pub fn forget(&mut self, programs: &Programs, pid: Pid) {
        if self.workers.remove(&pid).is_some() {
            let _ = programs.skeleton.maps.cl_proxies.delete(&pid.to_key());
        }
        self.followed.retain(|&followed| followed != pid);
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

    /// The traffic that the probes suffice for, if the proxy's async tasks could be followed at their socket calls.
    pub fn expected_traffic(&self, programs: &Programs) -> Option<Traffic> {
        let has_tasks = programs.has_tasks().load(SeqCst) != 0;
        (has_tasks && self.may_follow_sockets(programs)).then_some(self.traffic)
    }

    /// Chooses each build's sites afresh, for other traffic. Call this while the probes are detached.
    pub fn expect(&mut self, programs: &Programs, routes: &mut Routes, traffic: Traffic) -> Result<()> {
        self.traffic = traffic;
        for (key, mut build) in std::mem::take(&mut self.builds) {
            if let Ok(old) = build {
                let new = self.register(programs, routes, old.usual_sites.clone(), old.task_id_offset)?;
                let users = self.workers.values_mut().filter(|build| Rc::ptr_eq(build, &old));
                users.for_each(|build| *build = new.clone());
                build = Ok(new);
            }
            self.builds.insert(key, build);
        }
        Ok(())
    }

    /// Charges each later hit of a uprobe this many times what it is charged now.
    pub fn scale_hit_cost(&mut self, programs: &Programs, routes: &mut Routes, factor: f64) {
        self.cost.hit_ns *= factor;
        for RegisteredSite { site, index } in self.builds.values().flatten().flat_map(|build| &build.sites) {
            let encoded = site_encoding::encode(site, &self.cost, |name| routes.fixed(programs, name));
            // The entry has been written before, so this can't fail.
            let _ = uprobes::write_site(programs, *index, &encoded);
        }
    }

    fn may_follow_sockets(&self, programs: &Programs) -> bool {
        programs.load_options.hooks.sockets && self.proxy.as_ref().is_some_and(|proxy| proxy.follow_sockets)
    }

    /// Whether any site reads the HTTP status of a response.
    pub fn reads_status(&self) -> bool {
        self.workers.values().flat_map(|build| &build.usual_sites).any(|site| site.status.is_some())
    }

    /// Chooses how a build is probed, and writes its sites into the BPF map of sites, unless the same ones are
    /// there already.
    fn register(
        &mut self,
        programs: &Programs,
        routes: &mut Routes,
        usual_sites: Vec<Site>,
        task_id_offset: Option<i32>,
    ) -> Result<Rc<Build>> {
        // A stall is told from a busy spell by its samples, so those must show their request.
        let shows_requests =
            task_id_offset.is_some() || usual_sites.iter().any(|site| site.route_is_on_stack);
        if programs.load_options.hooks.turns && shows_requests && self.stall_watch.is_none() {
            self.stall_watch = Some(StallWatch::start(programs, task_id_offset.is_some())?);
        }
        let is_first = self.builds.values().flatten().next().is_none();
        let may_follow_sockets = shows_requests
            && self.may_follow_sockets(programs)
            && (is_first || self.accounting == Accounting::Sockets);
        let (accounting, sites) =
            match may_follow_sockets.then(|| socket_sites(&usual_sites, self.traffic)).flatten() {
                Some(sites) => (Accounting::Sockets, sites),
                None => (Accounting::Uprobes, usual_sites.clone()),
            };
        let place = |site: &Site| (site.binary.id, site.file_offset);
        let same = |build: &&Rc<Build>| {
            build.sites.iter().map(|entry| place(&entry.site)).eq(sites.iter().map(place))
        };
        if let Some(known) = self.builds.values().flatten().find(same) {
            return Ok(known.clone());
        }
        if is_first {
            self.accounting = accounting;
            let reads_wire = task_id_offset.is_some()
                && accounting == Accounting::Sockets
                && self.traffic == Traffic::Plain;
            programs.has_tasks().store(task_id_offset.is_some().into(), SeqCst);
            programs.expected_traffic().store(self.traffic as u32, SeqCst);
            programs.routes_from_reads().store(reads_wire.into(), SeqCst);
        }
        let mut registered = Vec::new();
        for site in sites {
            if site.route_is_on_stack {
                programs.stack_route_site().store(self.sites_used, SeqCst);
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
            registered.push(RegisteredSite { site, index: self.sites_used });
            self.sites_used += 1;
        }
        Ok(Rc::new(Build { usual_sites, sites: registered, accounting, task_id_offset }))
    }
}

/// Removes and returns the in-flight requests of the processes for which `should_abandon` is true.
pub fn abandon_requests(programs: &Programs, should_abandon: impl Fn(Pid) -> bool) -> Vec<types::request> {
    let table = &programs.skeleton.maps.cl_requests;
    let keys = table.keys().take(table.max_entries() as usize);
    let keys: Vec<_> =
        keys.filter(|key| should_abandon(Pid(types::request_key::from_bytes(key).pid))).collect();
    let entries = keys.iter().filter_map(|key| Some(Plain::from_bytes(&table.lookup_and_delete(key).ok()??)));
    // An entry that was never admitted only marks a connection whose next request is about to begin.
    entries
        .filter(|entry: &types::request| u32::from(entry.admission) != types::admission::ADMIT_NONE.0)
        .collect()
}
