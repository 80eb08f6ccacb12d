//! The whole report: each recording, and then each proxy on each host generation.

use super::cache::Sensitivity;
use super::costs::{self, RouteCost};
use super::coverage::{self, CpuAccount, EventReport, Lost, Stacks};
use super::functions::{self, FunctionCost};
use super::host::{self, Departure, Memory, SensorReading};
use super::latency::{self, Heatmap, Outlasted, Slow};
use super::memory::{self, Accesses, L3Report, Loads, Region};
use super::profile::{Filter, Profile};
use super::statistics::{ratio, ratio_at_one_mix};
use super::workers::{self, Domain, Worker};
use crate::model::units::key;
use crate::model::{Event, EventUse, Host, LuaMode, Merged, Recording, Totals};
use crate::profiles::{Profiles, Published};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The JSON of `cachelens report`.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    pub recordings: Vec<RecordingReport>,
    pub groups: Vec<Group>,
    /// What others measured on the generations, where there is a projection to set beside it.
    pub published: Vec<Published>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct RecordingReport {
    pub id: String,
    pub file: String,
    /// This is set in a fleet's report, where one entry is the sum of a group's recordings.
    pub merged: Option<Merged>,
    pub started_unix_ns: u64,
    pub duration_ns: f64,
    pub host: Host,
    pub departures: Vec<Departure>,
    /// The sensors' readings in each window. It is empty where the host has no sensors.
    pub conditions: Vec<SensorReading>,
    /// The results of `host --measure`.
    pub memory: Option<Memory>,
    pub program: String,
    pub proxy: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// The share of the time for which requests were probed.
    pub measured_share: f64,
    pub events: Vec<EventReport>,
    pub stacks: Stacks,
    /// The share of all CPU time in each of LuaJIT's modes.
    pub lua: Option<BTreeMap<LuaMode, f64>>,
    pub cpu: CpuAccount,
    pub losses: Vec<Lost>,
    pub notes: Vec<String>,
    /// Why the end of the file is missing.
    pub damage: Option<String>,
    /// The format that it was imported from.
    pub imported: Option<String>,
    pub l3_domains: Vec<L3Report>,
    pub routes: Vec<RouteCost>,
    pub outlasted: Vec<Outlasted>,
    pub slowest: Vec<Slow>,
    pub heatmap: Option<Heatmap>,
    pub workers: Vec<Worker>,
    pub domains: Vec<Domain>,
    pub sensitivity: Option<Sensitivity>,
}

/// The recordings of one proxy on one host generation, pooled.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Group {
    /// A title for people to read.
    pub title: String,
    /// The two halves of the title: what ran, and where.
    #[serde(skip)]
    pub subject: String,
    #[serde(skip)]
    pub place: String,
    pub proxy: Option<String>,
    pub generation: Option<String>,
    /// The group's value of the label that `--by` names.
    pub label: Option<String>,
    pub hosts: usize,
    /// The indices of the group's entries in the report's `recordings`.
    pub recordings: Vec<usize>,
    /// The recordings that `routes` comes from. An experiment's recording is used only where there is no other.
    pub cost_recordings: Vec<usize>,
    pub routes: Vec<RouteCost>,
    pub functions: Vec<FunctionCost>,
    /// The latency of all sampled loads, whether or not they have a route.
    pub mem_latency: Option<BTreeMap<String, Loads>>,
    pub regions: Vec<Region>,
    pub sensitivity: Option<Sensitivity>,
}

impl Report {
    pub fn new(files: &[(PathBuf, Recording)], profiles: &Profiles) -> Report {
        Report::by(files, None, profiles)
    }

    /// Makes a report in which each value of the label has groups of its own.
    pub fn by(files: &[(PathBuf, Recording)], label: Option<&str>, profiles: &Profiles) -> Report {
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (index, (_, recording)) in files.iter().enumerate() {
            let value = label.and_then(|label| recording.meta.all_labels().remove(&key(label)));
            groups.entry((identity(recording, profiles), value)).or_default().push(index);
        }
        let group = |(((subject, place), value), members): (((String, String), Option<String>), _)| {
            let place = match label {
                Some(label) => format!("{place}, {label}={}", value.as_deref().unwrap_or("(none)")),
                None => place,
            };
            Group { label: value, ..Group::new(subject, place, members, files, profiles) }
        };
        let mut groups: Vec<Group> = groups.into_iter().map(group).collect();
        set_measured_beside_projected(&mut groups, files);
        let projects = groups
            .iter()
            .filter_map(|group| group.sensitivity.as_ref())
            .any(|found| !found.generations.is_empty());
        Report {
            schema: 1,
            recordings: files
                .iter()
                .map(|(path, recording)| RecordingReport::new(path, recording, profiles))
                .collect(),
            groups,
            published: profiles
                .generations
                .iter()
                .filter(|_| projects)
                .flat_map(|generation| generation.published())
                .collect(),
        }
    }

    /// The recordings that a group's costs come from.
    pub fn behind_costs(&self, group: &Group) -> impl Iterator<Item = &RecordingReport> {
        group.cost_recordings.iter().map(|&index| &self.recordings[index])
    }

    /// For each group, a profile of each event that has samples. `files` are those that the report was made from.
    pub fn profiles<'r>(&self, files: &'r [(PathBuf, Recording)]) -> Vec<Vec<Profile<'r>>> {
        let profile = |indices: &[usize], event: &str| {
            let recordings: Vec<&Recording> = indices.iter().map(|&index| &files[index].1).collect();
            Profile::new(&recordings, &Filter { event: Some(event.into()), ..Filter::default() }).ok()
        };
        let of_group = |group: &Group| {
            let events = &files[group.cost_recordings[0]].1.meta.events;
            let sampled = events.iter().filter(|event| event.usage == EventUse::Sampled);
            let mut profiles: Vec<_> =
                sampled.filter_map(|event| profile(&group.cost_recordings, &event.name)).collect();
            if group.sensitivity.as_ref().is_some_and(|found| !found.functions.is_empty()) {
                profiles.extend(profile(&group.recordings, Event::CACHE_SENSITIVITY));
            }
            profiles
        };
        self.groups.iter().map(of_group).collect()
    }
}

fn set_measured_beside_projected(groups: &mut [Group], files: &[(PathBuf, Recording)]) {
    let what = |group: &Group| {
        let meta = &files[group.recordings[0]].1.meta;
        (meta.proxy.clone(), meta.program.clone())
    };
    // Each route's share of the requests and its CPU time, with nothing taken away.
    let calm_costs = |group: &Group| -> BTreeMap<String, (f64, f64)> {
        match group
            .sensitivity
            .as_ref()
            .filter(|_| files[group.cost_recordings[0]].1.meta.experiment.is_some())
        {
            Some(found) => found.routes.iter().map(|r| (r.route.clone(), (r.share, r.warm_cpu_ns))).collect(),
            None => {
                group.routes.iter().map(|r| (r.route.clone(), (r.request_rate, r.net_cpu_ns()))).collect()
            }
        }
    };
    let known: Vec<_> =
        groups.iter().map(|group| (what(group), group.generation.clone(), calm_costs(group))).collect();
    for (group, (own, _, base)) in groups.iter_mut().zip(&known) {
        let Some(Sensitivity { generations, routes, .. }) = &mut group.sensitivity else { continue };
        let by_route = routes.iter_mut().map(|route| (Some(&route.route), &mut route.generations));
        for (route, costs) in by_route.chain([(None, generations)]) {
            for cost in costs {
                let Some(other) =
                    known.iter().find(|other| other.0 == *own && other.1.as_ref() == Some(&cost.name))
                else {
                    continue;
                };
                let picked = base.iter().filter(|entry| route.is_none_or(|route| route == entry.0));
                cost.measured_ratio = ratio_at_one_mix(
                    picked.filter_map(|(name, &(weight, here))| Some((weight, other.2.get(name)?.1, here))),
                );
            }
        }
    }
}

/// What ran, and where. Unrecognised programs stay apart by name, and unrecognised hosts by CPU.
fn identity(recording: &Recording, profiles: &Profiles) -> (String, String) {
    let (meta, host) = (&recording.meta, &recording.meta.host);
    let what = match meta.proxy.as_deref() {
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
    (what, place)
}

impl RecordingReport {
    fn new(path: &Path, recording: &Recording, profiles: &Profiles) -> RecordingReport {
        let (meta, totals) = (recording.meta.clone(), Totals::of(recording));
        let is_single = meta.merged.is_none();
        let (workers, domains) = if is_single { workers::of(recording) } else { Default::default() };
        RecordingReport {
            workers,
            domains,
            outlasted: latency::outlasted(&totals),
            slowest: latency::slowest(recording),
            heatmap: latency::heatmap(recording),
            merged: meta.merged,
            id: meta.id,
            file: path.to_string_lossy().into(),
            started_unix_ns: meta.started_unix_ns,
            duration_ns: totals.duration_ns(),
            departures: host::departures(&meta.host, profiles),
            conditions: host::sensor_readings(recording),
            memory: meta.memory.as_ref().map(|bench| Memory::of(bench, &meta.host)),
            host: meta.host,
            program: meta.program,
            proxy: meta.proxy,
            labels: meta.labels,
            measured_share: totals.measured_share(),
            events: coverage::events(recording, &totals),
            stacks: coverage::stacks(recording),
            lua: coverage::lua_modes(recording),
            cpu: coverage::cpu_account(recording, &totals, profiles),
            losses: coverage::losses(&totals),
            notes: meta.notes,
            imported: meta.imported,
            l3_domains: memory::l3_domains(recording),
            damage: recording.damage.map(|damage| damage.to_string()),
            routes: costs::by_route(&[recording]),
            sensitivity: Sensitivity::of(&[recording], profiles),
        }
    }
}

impl Group {
    /// The CPU time of the average request, without the probes' share. It is `None` if no request was measured.
    pub fn mean_cpu_ns(&self) -> Option<f64> {
        let cpu_rate = self.routes.iter().map(|route| route.net_cpu_ns() * route.request_rate).sum();
        ratio(cpu_rate, self.routes.iter().map(|route| route.request_rate).sum())
    }

    fn new(
        subject: String,
        place: String,
        members: Vec<usize>,
        files: &[(PathBuf, Recording)],
        profiles: &Profiles,
    ) -> Group {
        let pick = |indices: &[usize]| indices.iter().map(|&index| &files[index].1).collect::<Vec<_>>();
        let undisturbed: Vec<usize> =
            members.iter().copied().filter(|&i| files[i].1.meta.experiment.is_none()).collect();
        let cost_recordings = if undisturbed.is_empty() { members.clone() } else { undisturbed };
        let all = pick(&members);
        let accesses = Accesses::of(&pick(&cost_recordings));
        Group {
            title: format!("{subject} on {place}"),
            subject,
            place,
            functions: functions::top(&pick(&cost_recordings)),
            mem_latency: accesses.latencies.by_source(),
            regions: accesses.regions.top(),
            proxy: all[0].meta.proxy.clone(),
            generation: all[0].meta.host.generation.clone(),
            label: None,
            hosts: all.iter().find_map(|recording| recording.meta.merged).map_or_else(
                || all.iter().map(|recording| &recording.meta.host.name).collect::<BTreeSet<_>>().len(),
                |merged| merged.hosts,
            ),
            routes: costs::by_route(&pick(&cost_recordings)),
            sensitivity: Sensitivity::of(&all, profiles),
            recordings: members,
            cost_recordings,
        }
    }
}
