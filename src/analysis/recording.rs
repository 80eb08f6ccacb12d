//! Gathers all that a report says about one recording.

use super::cache::Sensitivity;
use super::costs::{self, RouteCost};
use super::coverage::{self, CpuAccount, EventReport, Lost, Stacks};
use super::host::{self, Departure, Memory, SensorReading};
use super::latency::{self, Heatmap, Outlasted, Slow};
use super::memory::{self, L3Report};
use super::peers::{self, Peer};
use super::reliability::{Discrepancy, discrepancies};
use super::stall::{StallReport, Stalls, WorstStalls};
use super::workers::{self, Domain, Worker};
use crate::model::{Accounting, Container, Host, LuaMode, Merged, Recording, Totals};
use crate::profiles::Profiles;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Debug, Serialize, JsonSchema)]
pub struct RecordingReport {
    pub id: String,
    pub file: String,
    /// This is set in a fleet's report, where one entry is the sum of a group's recordings.
    pub merged: Option<Merged>,
    pub started_unix_ns: u64,
    pub duration_ns: f64,
    pub host: Host,
    /// The settings in which the host differs from the profile of its server generation.
    pub departures: Vec<Departure>,
    /// The sensors' readings, about once a second. The list is empty where the host has no sensors.
    pub conditions: Vec<SensorReading>,
    /// The results of `host --measure`.
    pub memory: Option<Memory>,
    pub program: String,
    pub proxy: Option<String>,
    /// How requests were followed. It is null where none were.
    pub accounting: Option<Accounting>,
    /// Whether the accounting of requests agrees with the sockets' traffic, the scheduler's CPU time and the samples. It
    /// is null where that was not checked.
    pub reliable: Option<bool>,
    /// The ways in which it disagrees.
    #[schemars(with = "Vec<String>")]
    pub discrepancies: Vec<Discrepancy>,
    pub labels: BTreeMap<String, String>,
    /// The containers that the target's processes ran in.
    pub containers: Vec<Container>,
    /// The share of the time for which requests were probed.
    pub measured_share: f64,
    pub events: Vec<EventReport>,
    pub stacks: Stacks,
    /// The share of all CPU time in each of LuaJIT's modes.
    pub lua: Option<BTreeMap<LuaMode, f64>>,
    pub cpu: CpuAccount,
    /// The ways in which data was lost, with a count of each.
    pub losses: Vec<Lost>,
    pub notes: Vec<String>,
    /// Why the end of the file is missing, if it is.
    pub damage: Option<String>,
    /// The format that the recording was imported from, if another tool made it.
    pub imported: Option<String>,
    /// The cache traffic of each L3 domain: a set of CPUs that share an L3 cache.
    pub l3_domains: Vec<L3Report>,
    pub routes: Vec<RouteCost>,
    /// The requests that were still in flight when a period of probing ended.
    pub outlasted: Vec<Outlasted>,
    pub slowest: Vec<Slow>,
    /// The longest times for which one request held its worker, longest first.
    pub stalls: Vec<StallReport>,
    /// The number of stalls, listed or not. It is null unless stalls were watched for throughout. Where
    /// they were not, `stalls` has those among the requests that were timed.
    pub stall_count: Option<usize>,
    #[serde(skip)]
    pub worst_stalls: Option<WorstStalls>,
    /// The upstream servers that measured requests waited for. Accounting by `uprobes` sees none.
    pub peers: Vec<Peer>,
    pub heatmap: Option<Heatmap>,
    pub workers: Vec<Worker>,
    /// The program's work in each L3 domain.
    pub domains: Vec<Domain>,
    /// How cost depends on the cache available. It is null without a cache experiment.
    pub sensitivity: Option<Sensitivity>,
    /// Whether the recording is of a cache experiment, which disturbs its costs.
    #[serde(skip)]
    pub is_experiment: bool,
}

impl RecordingReport {
    pub(super) fn new(recording: &Recording, profiles: &Profiles) -> RecordingReport {
        let (meta, totals) = (recording.meta.clone(), Totals::of(recording));
        let is_single = meta.merged.is_none();
        let (workers, domains) = if is_single { workers::of(recording) } else { Default::default() };
        let stalls = Stalls::of(recording, &totals);
        let discrepancies = discrepancies(recording, &totals, profiles);
        RecordingReport {
            reliable: discrepancies.as_ref().map(Vec::is_empty),
            discrepancies: discrepancies.unwrap_or_default(),
            workers,
            domains,
            outlasted: latency::outlasted(&totals),
            slowest: latency::slowest(recording),
            stall_count: (meta.watches_stalls && is_single).then_some(stalls.count),
            stalls: stalls.listed,
            worst_stalls: stalls.worst,
            peers: peers::of(recording),
            accounting: meta.proxy.is_some().then_some(meta.accounting),
            heatmap: latency::heatmap(recording),
            merged: meta.merged,
            is_experiment: meta.experiment.is_some(),
            id: meta.id,
            file: recording.file.clone(),
            started_unix_ns: meta.started_unix_ns,
            duration_ns: totals.duration_ns(),
            departures: host::departures(&meta.host, profiles),
            conditions: host::sensor_readings(recording),
            memory: meta.memory.as_ref().map(|bench| Memory::of(bench, &meta.host)),
            host: meta.host,
            program: meta.program,
            proxy: meta.proxy,
            labels: meta.labels,
            containers: meta.containers,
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
            routes: costs::by_route(&[recording], &totals),
            sensitivity: Sensitivity::of(&[recording], profiles),
        }
    }
}
