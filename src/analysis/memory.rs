//! Summarises sampled memory accesses: the level that served each load, and the mapping that each address
//! fell in. It also reports the traffic of each L3 domain (a set of CPUs that share an L3 cache).

use super::statistics::ratio;
use crate::cost::Distribution;
use crate::model::{Access, Histogram, L3Traffic, Recording, Sample, Source};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The most memory mappings that are listed for each event. The limit only keeps the table readable.
const MAX_REGIONS_PER_EVENT: usize = 12;

/// The sampled loads that one level of cache or memory served.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Loads {
    /// The loads' latency, in cycles.
    #[serde(flatten)]
    pub latency: Distribution,
    pub samples: u64,
    /// These loads' share of all sampled loads.
    pub share: f64,
}

/// Histograms of load latency in cycles, by the level of cache or memory that served the load.
#[derive(Default)]
pub struct Latencies(BTreeMap<Option<Source>, Histogram>);

impl Latencies {
    pub fn add(&mut self, sample: &Sample) {
        if let Some(Access { latency: Some(cycles), source, .. }) = sample.access {
            self.0.entry(source).or_default().add_many(cycles.into(), sample.count());
        }
    }

    /// The loads by the level that served them, or `None` if no load was sampled.
    pub fn by_source(&self) -> Option<BTreeMap<String, Loads>> {
        let all: u64 = self.0.values().map(Histogram::count).sum();
        let loads = |(source, cycles): (&Option<Source>, &Histogram)| {
            let loads = Loads {
                latency: Distribution::of(cycles)?,
                samples: cycles.count(),
                share: cycles.count() as f64 / all as f64,
            };
            Some((source.map_or("unknown".into(), Source::name), loads))
        };
        (all > 0).then(|| self.0.iter().filter_map(loads).collect())
    }
}

/// The samples of one event whose data address fell in one memory mapping.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Region {
    pub event: String,
    pub region: String,
    pub samples: u64,
    /// This mapping's share of the event's samples that have an address.
    pub share: f64,
}

/// Counts of samples, by event and then by region of memory.
#[derive(Default)]
pub struct Regions<'r>(BTreeMap<&'r str, BTreeMap<&'r str, u64>>);

impl<'r> Regions<'r> {
    pub fn add(&mut self, recording: &'r Recording, sample: &Sample) {
        if let Some(region) = sample.access.and_then(|access| access.region) {
            let event = self.0.entry(&recording.event_of(sample).name).or_default();
            *event.entry(&recording.regions[region as usize]).or_default() += sample.count();
        }
    }

    /// The most sampled regions for each event.
    pub fn top(&self) -> Vec<Region> {
        let of_event = |(event, regions): (&&str, &BTreeMap<&str, u64>)| {
            let all = regions.values().sum::<u64>() as f64;
            let region = |(name, &samples): (&&str, &u64)| Region {
                event: event.to_string(),
                region: name.to_string(),
                samples,
                share: samples as f64 / all,
            };
            let mut found: Vec<_> = regions.iter().map(region).collect();
            found.sort_by_key(|region| std::cmp::Reverse(region.samples));
            found.into_iter().take(MAX_REGIONS_PER_EVENT)
        };
        self.0.iter().flat_map(of_event).collect()
    }
}

/// The latencies and the memory mappings of some sampled accesses.
#[derive(Default)]
pub struct Accesses<'r> {
    pub latencies: Latencies,
    pub regions: Regions<'r>,
}

impl<'r> Accesses<'r> {
    pub fn of(recordings: &[&'r Recording]) -> Accesses<'r> {
        Accesses::by(recordings, |_, _| Some("")).remove("").unwrap_or_default()
    }

    /// Groups the sampled accesses by `key`, such as their route. Samples with no key are left out.
    pub fn by(
        recordings: &[&'r Recording],
        key: impl Fn(&'r Recording, &Sample) -> Option<&'r str>,
    ) -> BTreeMap<&'r str, Accesses<'r>> {
        let mut all = BTreeMap::<_, Accesses>::new();
        for recording in recordings {
            for sample in recording.samples.iter().filter(|sample| sample.access.is_some()) {
                if let Some(found) = key(recording, sample).map(|key| all.entry(key).or_default()) {
                    found.latencies.add(sample);
                    found.regions.add(recording, sample);
                }
            }
        }
        all
    }
}

/// One L3 domain's traffic, from every process on it and not only from the target.
#[derive(Debug, Serialize, JsonSchema)]
pub struct L3Report {
    pub domain: u32,
    pub miss_rate: Option<f64>,
    pub misses_per_second: Option<f64>,
    /// The mean latency of a miss, in `latency_unit`.
    pub miss_latency: Option<f64>,
    pub latency_unit: Option<String>,
}

pub fn l3_domains(recording: &Recording) -> Vec<L3Report> {
    let report = |domain: u32| {
        let sum =
            |field: fn(&L3Traffic) -> u64| recording.total(|window| window.l3.get(&domain).map_or(0, field));
        let counted_ns = recording.total(|window| window.l3.get(&domain).map_or(0, |_| window.duration_ns));
        L3Report {
            domain,
            miss_rate: ratio(sum(|l3| l3.misses), sum(|l3| l3.accesses)),
            misses_per_second: ratio(sum(|l3| l3.misses) * 1e9, counted_ns),
            miss_latency: ratio(sum(|l3| l3.latency), sum(|l3| l3.timed_misses)),
            latency_unit: recording.meta.l3_latency_unit.clone(),
        }
    };
    let domains: BTreeSet<u32> =
        recording.windows.iter().flat_map(|window| window.l3.keys().copied()).collect();
    domains.into_iter().map(report).collect()
}
