//! Pools the recordings of one proxy on one server generation into a group, which a report treats as a unit.

use super::breakdown::{Breakdown, Work};
use super::cache::Sensitivity;
use super::costs::{self, RouteCost};
use super::functions::{self, FunctionCost};
use super::load::{LoadPoint, Traffic};
use super::memory::{Accesses, Loads, Region};
use super::pool::Pool;
use super::profile::{Filter, Profile};
use super::statistics::{Weighted, ratio, ratio_at_base_weights};
use crate::model::units::key;
use crate::model::{Event, EventUse, Meta, Recording, Totals};
use crate::profiles::Profiles;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The recordings of one proxy on one host generation, pooled.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Group {
    /// A title for people to read.
    pub title: String,
    /// The first half of the title: the proxy or program that ran.
    #[serde(skip)]
    pub subject: String,
    /// The second half of the title: the kind of host that it ran on.
    #[serde(skip)]
    pub place: String,
    pub proxy: Option<String>,
    pub generation: Option<String>,
    /// The group's value of the label that `--by` names.
    pub label: Option<String>,
    pub hosts: usize,
    /// The indices of the group's entries in the report's `recordings`.
    pub recordings: Vec<usize>,
    /// The indices of the recordings that `routes` comes from. A cache experiment disturbs costs, so its
    /// recording is used only where there is no other.
    pub cost_recordings: Vec<usize>,
    pub routes: Vec<RouteCost>,
    pub functions: Vec<FunctionCost>,
    /// The latency of all sampled loads, whether or not they have a route.
    pub mem_latency: Option<BTreeMap<String, Loads>>,
    /// The memory mappings that sampled accesses fell in most often.
    pub regions: Vec<Region>,
    /// How cost depends on the cache available. It is null without a cache experiment.
    pub sensitivity: Option<Sensitivity>,
    /// The latency that these requests are projected to have on the same host, at each utilisation. It is empty if
    /// too few were timed.
    pub load: Vec<LoadPoint>,
    #[serde(skip)]
    pub breakdown: Breakdown,
    /// The sum of the group's ordinary recordings, if it has any, and then those of its experiments.
    #[serde(skip)]
    sources: Vec<Recording>,
}

/// The recordings of one group, gathered one at a time.
#[derive(Default)]
pub(super) struct Members {
    /// The recordings' indices in the report.
    indices: Vec<usize>,
    /// Those of `indices` that are not of an experiment.
    undisturbed: Vec<usize>,
    host_names: BTreeSet<String>,
    /// The number of hosts, where ClickHouse has counted them.
    counted_hosts: Option<usize>,
    pool: Pool,
}

impl Members {
    pub(super) fn add(&mut self, index: usize, recording: &Recording) {
        let meta = &recording.meta;
        self.indices.push(index);
        self.undisturbed.extend(meta.experiment.is_none().then_some(index));
        self.host_names.insert(meta.host.name.clone());
        self.counted_hosts = self.counted_hosts.or(meta.merged.map(|merged| merged.hosts));
        self.pool.add(recording, &Filter::default());
    }
}

/// The recordings that a group's costs come from. A cache experiment disturbs costs, so this is the sum of
/// the ordinary recordings if there is one, and otherwise all the experiments.
fn cost_sources(sources: &[Recording]) -> Vec<&Recording> {
    let count = if sources[0].meta.experiment.is_none() { 1 } else { sources.len() };
    sources[..count].iter().collect()
}

/// The key by which recordings are grouped. Unrecognised programs are told apart by name, and unrecognised
/// hosts by CPU.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Identity {
    /// The title of the proxy, or the name of the program.
    subject: String,
    /// The title of the server generation, or a description of the CPU.
    place: String,
    /// The recordings' value of the label that `--by` names.
    label: Option<String>,
}

impl Identity {
    pub(super) fn of(recording: &Recording, label: Option<&str>, profiles: &Profiles) -> Identity {
        let (meta, host) = (&recording.meta, &recording.meta.host);
        let subject = match meta.proxy.as_deref() {
            None | Some(Meta::ANY_SERVER) => meta.program.clone(),
            Some(name) => match profiles.proxies.iter().find(|proxy| proxy.name == name) {
                Some(proxy) => proxy.title.clone(),
                None => format!("{} ({name} probes)", meta.program),
            },
        };
        let place = match (&host.generation, &host.microarchitecture) {
            (Some(name), _) => profiles.generation(name).map_or(name.clone(), |known| known.title.clone()),
            (None, Some(core)) => format!("an unrecognised host ({}, {core})", host.cpu),
            (None, None) => format!("an unrecognised host ({})", host.cpu),
        };
        Identity { subject, place, label: label.and_then(|label| meta.all_labels().remove(&key(label))) }
    }
}

impl Group {
    /// The CPU time of the average request, without the probes' share. It is `None` if no request was timed.
    pub fn mean_cpu_ns(&self) -> Option<f64> {
        let cpu_rate = self.routes.iter().map(|route| route.net_cpu_ns() * route.request_rate).sum();
        ratio(cpu_rate, self.routes.iter().map(|route| route.request_rate).sum())
    }

    /// The CPU profile of one kind of work, or of all.
    pub fn cpu_profile(&self, work: Option<&Work>) -> Option<Profile<'_>> {
        self.breakdown.profile(&cost_sources(&self.sources), work)
    }

    /// A profile of each event but CPU time that has samples.
    pub fn other_profiles(&self) -> Vec<Profile<'_>> {
        let profile = |sources: &[_], event: &str| {
            Profile::new(sources, &Filter { event: Some(event.into()), ..Filter::default() }).ok()
        };
        let mut seen = BTreeSet::from([Event::CPU_TIME]);
        let events = self.sources[0].meta.events.iter();
        let sampled =
            events.filter(|event| event.usage == EventUse::Sampled && seen.insert(event.name.as_str()));
        let mut profiles: Vec<_> =
            sampled.filter_map(|event| profile(&cost_sources(&self.sources), &event.name)).collect();
        if self.sensitivity.as_ref().is_some_and(|found| !found.functions.is_empty()) {
            profiles.extend(profile(&Vec::from_iter(&self.sources), Event::CACHE_SENSITIVITY));
        }
        profiles
    }

    pub(super) fn new(
        identity: Identity,
        label_name: Option<&str>,
        members: Members,
        profiles: &Profiles,
    ) -> Group {
        let Identity { subject, mut place, label } = identity;
        if let Some(name) = label_name {
            place += &format!(", {name}={}", label.as_deref().unwrap_or("(none)"));
        }
        let sources = members.pool.into_recordings();
        let (all, cost_sources) = (Vec::from_iter(&sources), cost_sources(&sources));
        let (accesses, totals) = (Accesses::of(&cost_sources), Totals::of_all(&cost_sources));
        Group {
            title: format!("{subject} on {place}"),
            subject,
            place,
            functions: functions::top(&cost_sources),
            mem_latency: accesses.latencies.by_source(),
            regions: accesses.regions.top(),
            proxy: all[0].meta.proxy.clone(),
            generation: all[0].meta.host.generation.clone(),
            label,
            hosts: members.counted_hosts.unwrap_or(members.host_names.len()),
            routes: costs::by_route(&cost_sources, &totals),
            breakdown: Breakdown::of(&cost_sources, &totals, profiles),
            sensitivity: Sensitivity::of(&all, profiles),
            load: Traffic::of(&all).as_ref().map_or_else(Vec::new, Traffic::as_recorded),
            cost_recordings: if members.undisturbed.is_empty() {
                members.indices.clone()
            } else {
                members.undisturbed
            },
            recordings: members.indices,
            sources,
        }
    }
}

/// A cache experiment projects a program's cost onto other server generations. Where the program was also
/// recorded on one of them, this sets the measured ratio of costs beside the projected one.
pub(super) fn add_measured_ratios(groups: &mut [Group]) {
    let all: Vec<_> = groups.iter().map(UndisturbedCosts::of).collect();
    for (group, own_costs) in groups.iter_mut().zip(&all) {
        let Some(Sensitivity { generations, routes, .. }) = &mut group.sensitivity else { continue };
        let by_route = routes.iter_mut().map(|route| (Some(route.route.as_str()), &mut route.generations));
        for (route, costs) in by_route.chain([(None, generations)]) {
            for cost in costs {
                let other_costs = all.iter().find(|other| other.is_same_program_on(own_costs, &cost.name));
                cost.measured_ratio = other_costs
                    .and_then(|other| ratio_at_base_weights(&other.routes, &own_costs.routes, route));
            }
        }
    }
}

/// What a group's routes cost while no experiment was taking cache away.
struct UndisturbedCosts {
    meta: Meta,
    /// Each route's CPU time for a request, weighted by its traffic.
    routes: BTreeMap<String, Weighted>,
}

impl UndisturbedCosts {
    fn of(group: &Group) -> UndisturbedCosts {
        let meta = group.sources[0].meta.clone();
        let was_disturbed = meta.experiment.is_some();
        let routes = match group.sensitivity.as_ref().filter(|_| was_disturbed) {
            Some(found) => found
                .routes
                .iter()
                .map(|route| {
                    (route.route.clone(), Weighted { value: route.warm_cpu_ns, weight: route.share })
                })
                .collect(),
            None => group
                .routes
                .iter()
                .map(|route| {
                    (route.route.clone(), Weighted { value: route.net_cpu_ns(), weight: route.request_rate })
                })
                .collect(),
        };
        UndisturbedCosts { meta, routes }
    }

    /// Whether these costs are of the same program as `other`, and were recorded on `generation`.
    fn is_same_program_on(&self, other: &UndisturbedCosts, generation: &str) -> bool {
        let meta = &self.meta;
        meta.proxy == other.meta.proxy
            && meta.program == other.meta.program
            && meta.host.generation.as_deref() == Some(generation)
    }
}
