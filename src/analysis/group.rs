//! Pools the recordings of one proxy on one server generation into a group, which a report treats as a unit.

use super::cache::Sensitivity;
use super::costs::{self, RouteCost};
use super::functions::{self, FunctionCost};
use super::memory::{Accesses, Loads, Region};
use super::statistics::Weighted;
use super::statistics::{ratio, ratio_at_base_weights};
use crate::model::Meta;
use crate::model::units::key;
use crate::model::{Recording, Totals};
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
            None => meta.program.clone(),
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

    /// Pools the recordings whose indices in `files` are `members`.
    pub(super) fn new(
        identity: Identity,
        label_name: Option<&str>,
        members: Vec<usize>,
        files: &[Recording],
        profiles: &Profiles,
    ) -> Group {
        let Identity { subject, mut place, label } = identity;
        if let Some(name) = label_name {
            place += &format!(", {name}={}", label.as_deref().unwrap_or("(none)"));
        }
        let pick = |indices: &[usize]| indices.iter().map(|&index| &files[index]).collect::<Vec<_>>();
        let undisturbed: Vec<usize> =
            members.iter().copied().filter(|&i| files[i].meta.experiment.is_none()).collect();
        let cost_recordings = if undisturbed.is_empty() { members.clone() } else { undisturbed };
        let all = pick(&members);
        let cost_sources = pick(&cost_recordings);
        let accesses = Accesses::of(&cost_sources);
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
            hosts: all.iter().find_map(|recording| recording.meta.merged).map_or_else(
                || all.iter().map(|recording| &recording.meta.host.name).collect::<BTreeSet<_>>().len(),
                |merged| merged.hosts,
            ),
            routes: costs::by_route(&cost_sources, &Totals::of_all(&cost_sources)),
            sensitivity: Sensitivity::of(&all, profiles),
            recordings: members,
            cost_recordings,
        }
    }
}

/// A cache experiment projects a program's cost onto other server generations. Where the program was also
/// recorded on one of them, this sets the measured ratio of costs beside the projected one.
pub(super) fn add_measured_ratios(groups: &mut [Group], files: &[Recording]) {
    let all: Vec<_> = groups.iter().map(|group| UndisturbedCosts::of(group, files)).collect();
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
struct UndisturbedCosts<'r> {
    meta: &'r Meta,
    /// Each route's CPU time for a request, weighted by its traffic.
    routes: BTreeMap<String, Weighted>,
}

impl<'r> UndisturbedCosts<'r> {
    fn of(group: &Group, files: &'r [Recording]) -> UndisturbedCosts<'r> {
        let was_disturbed = files[group.cost_recordings[0]].meta.experiment.is_some();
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
        UndisturbedCosts { meta: &files[group.recordings[0]].meta, routes }
    }

    /// Whether these costs are of the same program as `other`, and were recorded on `generation`.
    fn is_same_program_on(&self, other: &UndisturbedCosts, generation: &str) -> bool {
        let meta = self.meta;
        meta.proxy == other.meta.proxy
            && meta.program == other.meta.program
            && meta.host.generation.as_deref() == Some(generation)
    }
}
