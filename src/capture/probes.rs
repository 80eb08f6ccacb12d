//! Keeps the request probes attached to each target process that runs the proxy.
//!
//! The request probes are the uprobes that follow a request from its start to its end. Each instruction that
//! gets one is called a site. Where requests can be followed at their socket calls, hooks in the kernel take the
//! place of most sites.

use super::calibrate;
use super::hooks::Hooks;
use super::links::Links;
use super::placement::Placement;
use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use super::records::Plain;
use super::routes::Routes;
use super::stall_watch::StallWatch;
use super::uprobes::LinkCloser;
use crate::model::{Accounting, Pid};
use crate::profiles::{Action, Proxy};
use crate::proxies::{Build, Follower, Traffic, explain, recognise};
use crate::target::Binary;
use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

pub struct Probes {
    /// The proxy that the user chose, or else the first of `candidates` to be found.
    pub proxy: Option<Proxy>,
    /// The known proxies to look for. The list is empty if the user chose a proxy.
    candidates: Vec<Proxy>,
    pub cost: ProbeCost,
    /// The result of each search for sites, keyed by the ids of the binaries that were searched.
    builds: HashMap<Vec<u32>, Result<Rc<Placement>, String>>,
    /// The number of entries used in the BPF map of sites, including those of the calibration.
    sites_used: u32,
    /// The build of each process that runs the proxy.
    workers: HashMap<Pid, Rc<Placement>>,
    /// The processes whose requests BPF has been told to follow at their socket calls.
    followed: Vec<Pid>,
    /// The hooks that watch for stalls, which stay attached while the request probes are out.
    pub stall_watch: Option<StallWatch>,
    /// The first build that was found, which decides what hooks are attached. A later one may still need uprobes.
    first: Option<Rc<Placement>>,
    /// Whether a known proxy was found while the target was being tried as any HTTP server.
    pub has_found_better: bool,
    /// The kind of traffic (plain HTTP/1, encrypted, or HTTP/2) that the sites of a proxy with async tasks
    /// are chosen for. Each kind needs more uprobes than the one before.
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
            first: None,
            has_found_better: false,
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

    pub fn accounting(&self) -> Accounting {
        self.first.as_ref().map(|first| first.method.accounting).unwrap_or_default()
    }

    /// Whether the target was found to be no known proxy, and is being tried as any HTTP server.
    pub fn is_trying_any_server(&self) -> bool {
        !self.is_chosen_by_user() && self.proxy.as_ref().is_some_and(|proxy| proxy.follow_traffic)
    }

    /// Forgets every process and build. From now on a process is treated as a generic HTTP server if
    /// `as_any_server` is set, and is otherwise recognised anew. Call this while the probes are detached.
    pub fn start_over(&mut self, programs: &Programs, as_any_server: bool) {
        Vec::from_iter(self.processes()).into_iter().for_each(|pid| self.forget(programs, pid));
        (self.builds, self.first, self.has_found_better) = Default::default();
        self.proxy = self.candidates.iter().find(|proxy| as_any_server && proxy.follow_traffic).cloned();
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
        let is_searched = |library: &&Rc<Binary>| {
            self.is_chosen_by_user() || self.candidates.iter().any(|proxy| proxy.may_use(&library.name))
        };
        let binaries =
            Vec::from_iter(binaries[..1].iter().chain(binaries[1..].iter().filter(is_searched)).cloned());
        let key: Vec<u32> = binaries.iter().map(|binary| binary.id).collect();
        if !self.builds.contains_key(&key) {
            let placement = match self.find(programs, &binaries) {
                Ok(build) => Ok(self.register(programs, routes, build.into())?),
                Err(why) => Err(why),
            };
            self.builds.insert(key.clone(), placement);
        }
        let found = self.builds[&key].clone();
        let unchanged = |placement: &Rc<Placement>| {
            self.workers.get(&pid).is_some_and(|known| Rc::ptr_eq(known, placement))
        };
        if !found.as_ref().is_ok_and(unchanged) {
            self.forget(programs, pid);
            self.workers.extend(found.iter().map(|placement| (pid, placement.clone())));
            self.tell_bpf(programs, pid, false);
            if let Some(watch) = self.stall_watch.as_ref().filter(|_| found.is_ok()) {
                watch.add_process(programs, pid);
            }
        }
        Ok(found.err())
    }

    /// Tells BPF that a process runs the proxy, and whether to follow its requests at their socket calls.
    fn tell_bpf(&self, programs: &Programs, pid: Pid, is_followed: bool) {
        let Some(placement) = self.workers.get(&pid) else { return };
        let process = types::proxy_process {
            follower: if is_followed { placement.method.follower } else { Follower::Nothing } as u32,
            nginx_site: placement.first_index,
            task_id_offset: placement.build.task_id_offset().unwrap_or(0),
        };
        let filter = programs.proxy_filter();
        filter[pid.0 as usize % filter.len()].store(1, SeqCst);
        // The map has room for every target process, so the update can't fail.
        let _ = programs.skeleton.maps.cl_proxies.update(&pid.to_key(), process.as_bytes(), MapFlags::ANY);
    }

    /// Attaches the probes to a process, unless the process does not run the proxy or is probed already.
    pub fn attach(&mut self, programs: &Programs, pid: Pid) -> Result<()> {
        let Some((placement, first)) =
            self.workers.get(&pid).zip(self.first.as_ref()).filter(|_| !self.links.has(pid))
        else {
            return Ok(());
        };
        self.links.ensure_host_wide(|| programs.hook_requests(first.method.follower))?;
        self.links.insert(pid, placement.attach(programs, pid)?);
        if placement.method.follower != Follower::Nothing {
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

    /// Searches a build of the recording's proxy. If no proxy is chosen yet, the first that is recognised is chosen.
    fn find(&mut self, programs: &Programs, binaries: &[Rc<Binary>]) -> Result<Build, String> {
        let means = programs.load_options.hooks.means;
        let build = match (recognise(&self.candidates, binaries, means), &self.proxy) {
            (Ok((proxy, build)), chosen)
                if chosen.as_ref().is_none_or(|chosen| chosen.name == proxy.name) =>
            {
                self.proxy = Some(proxy.clone());
                build
            }
            (Ok(_), _) if self.is_trying_any_server() => {
                self.has_found_better = true;
                return Err("a known proxy".into());
            }
            (Ok((Proxy { title, .. }, _)), _) => {
                let note = format!(
                    "{} is {title}, and a recording probes one proxy; record it separately",
                    binaries[0].name
                );
                self.notes.insert(note.clone());
                return Err(note);
            }
            (Err(_), Some(proxy)) if self.is_chosen_by_user() || proxy.follow_traffic => {
                Build::of(proxy, binaries, means).map_err(|error| explain(&error, &binaries[0]))?
            }
            (Err(near_miss), _) => {
                self.notes.extend(near_miss.map(|why| why.to_string()));
                return Err("no known proxy".into());
            }
        };
        self.notes.extend(build.notes.iter().cloned());
        Ok(build)
    }

    /// The traffic that the probes suffice for, if other traffic would need other probes.
    pub fn expected_traffic(&self) -> Option<Traffic> {
        let first = self.first.as_ref()?;
        first.depends_on_traffic.then_some(self.traffic)
    }

    /// Chooses each build's sites afresh, for other traffic. Call this while the probes are detached.
    pub fn expect(&mut self, programs: &Programs, routes: &mut Routes, traffic: Traffic) -> Result<()> {
        (self.traffic, self.first) = (traffic, None);
        for (key, mut placement) in std::mem::take(&mut self.builds) {
            if let Ok(old) = placement {
                let new = self.register(programs, routes, old.build.clone())?;
                let users = self.workers.values_mut().filter(|placement| Rc::ptr_eq(placement, &old));
                users.for_each(|placement| *placement = new.clone());
                placement = Ok(new);
            }
            self.builds.insert(key, placement);
        }
        Ok(())
    }

    /// Charges each later hit of a uprobe this many times what it is charged now.
    pub fn scale_hit_cost(&mut self, programs: &Programs, routes: &mut Routes, factor: f64) {
        self.cost.hit_ns *= factor;
        for placement in self.builds.values().flatten() {
            // The entries have been written before, so this can't fail.
            let _ = placement.write(programs, routes, &self.cost);
        }
    }

    /// Whether the HTTP status of a response can be read.
    pub fn reads_status(&self) -> bool {
        self.workers.values().any(|placement| placement.build.reads_status())
    }

    /// Whether some probe should be reached by every request.
    pub fn has_site_on_every_request(&self) -> bool {
        self.builds
            .values()
            .flatten()
            .flat_map(|placement| &placement.method.sites)
            .any(|site| site.is_on_every_request)
    }

    /// Chooses how a build is probed, and writes its sites into the BPF map of sites, unless the same ones are
    /// there already.
    fn register(
        &mut self,
        programs: &Programs,
        routes: &mut Routes,
        build: Rc<Build>,
    ) -> Result<Rc<Placement>> {
        let Hooks { turns, mut means, .. } = programs.load_options.hooks;
        if turns && build.shows_requests() && self.stall_watch.is_none() {
            self.stall_watch = Some(StallWatch::start(programs, build.task_id_offset().is_some())?);
        }
        means.prefers_uprobes |=
            self.first.as_ref().is_some_and(|first| first.method.follower == Follower::Nothing);
        let method = build.method(means, self.traffic);
        if let Some(known) = self.builds.values().flatten().find(|known| known.has_sites(&method.sites)) {
            return Ok(known.clone());
        }
        let (follower, depends_on_traffic) = (method.follower, build.depends_on_traffic(means));
        let placement =
            Rc::new(Placement { build, method, first_index: self.sites_used, depends_on_traffic });
        placement.write(programs, routes, &self.cost)?;
        self.sites_used += placement.method.sites.len() as u32;
        self.notes.extend(placement.warnings(&self.cost));
        if self.first.is_none() {
            let reads_wire =
                follower == Follower::Polls || follower == Follower::Tasks && self.traffic == Traffic::Plain;
            programs.expected_traffic().store(self.traffic as u32, SeqCst);
            programs.routes_from_reads().store((turns && reads_wire).into(), SeqCst);
            let has_parser = placement.method.sites.iter().any(|site| site.actions == [Action::Start]);
            programs.has_parser().store((follower == Follower::Polls && has_parser).into(), SeqCst);
            programs.counts_unread().store((!self.is_trying_any_server()).into(), SeqCst);
            self.first = Some(placement.clone());
        }
        Ok(placement)
    }
}
