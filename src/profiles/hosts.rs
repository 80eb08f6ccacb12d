//! Parses host profiles. Each describes one generation of server (its CPU, caches and expected settings),
//! onto which a measured cost can be projected.

use super::Profile;
use super::memory::{CurvePoint, MemorySystem};
use crate::model::units::{bytes, parse_size};
use crate::model::{Setting, did_you_mean};
use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Range;

// These ranges are far wider than those of real servers, and narrow enough to catch a unit that is wrong by a
// factor of a thousand.
const POSSIBLE_CACHE_BYTES: Range<u64> = 64 << 10..64 << 30;
const POSSIBLE_GHZ: Range<f64> = 0.1..20.0;
const POSSIBLE_WATTS: Range<f64> = 3.0..20e3;
pub(super) const POSSIBLE_GB_PER_S: Range<f64> = 1.0..100e3;

/// A value from a host profile, with a citation.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Figure<T> {
    pub value: T,
    /// A key of the profile's `sources`.
    source: String,
    /// Whether the value is an assumption that no source confirms.
    #[serde(default)]
    unconfirmed: bool,
}

impl<T> Figure<T> {
    /// A value that the user gave on the command line, which needs no source.
    pub(super) fn given(value: T) -> Figure<T> {
        Figure { value, source: String::new(), unconfirmed: false }
    }
}

/// A number of bytes, which a profile writes like `32 MB`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Size, String> {
        parse_size(&text).map(Size)
    }
}

/// One model of server. An L3 domain is a set of cores that share an L3 cache.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Generation {
    #[serde(skip)]
    pub name: String,
    /// Whether the user described this host on the command line.
    #[serde(skip)]
    pub is_what_if: bool,
    pub title: String,
    /// The name of the generation that this one replaces. Reports compare the costs of the two.
    pub(super) predecessor: Option<String>,
    /// Words that the CPU's model name holds, in this order.
    pub cpu: Figure<String>,
    pub cores: Figure<u32>,
    /// The hardware threads, each of which runs one of the proxy's workers.
    pub threads: Figure<u32>,
    /// A thread's speed apart from its cache misses, as a ratio to the recorded host's. `None` means 1.
    #[serde(skip)]
    pub speed: Option<f64>,
    pub(super) l2_per_core: Option<Figure<Size>>,
    l3_total: Option<Figure<Size>>,
    pub(super) l3_per_domain: Option<Figure<Size>>,
    pub(super) cores_per_domain: Option<Figure<u32>>,
    base_ghz: Option<Figure<f64>>,
    boost_ghz: Option<Figure<f64>>,
    pub(super) tdp_watts: Option<Figure<f64>>,
    /// The peak bandwidth of all the memory channels.
    pub(super) memory_gb_per_s: Option<Figure<f64>>,
    /// The latency of a load at each bandwidth, as `host --measure` gives it.
    pub(super) loaded_latency: Option<Figure<Vec<CurvePoint>>>,
    /// The expected value of each firmware or kernel setting, or `same as` and the name of another setting.
    #[serde(default)]
    expected: BTreeMap<String, Figure<String>>,
    /// The figures that others published, by what was measured.
    #[serde(default)]
    pub(super) published: BTreeMap<String, Figure<String>>,
    sources: BTreeMap<String, String>,
}

/// One L3 domain, as the proxy uses it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Domain {
    /// The size of each core's L2.
    pub l2_bytes: f64,
    pub l3_bytes: f64,
    /// The mean number of workers that share the L3.
    pub workers: f64,
    /// The mean number of workers that share an L2 which is in use.
    pub workers_per_core: f64,
}

/// A published figure about a generation, as its source gave it. Reports only quote it, and no model is
/// fitted to it.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Published {
    pub generation: String,
    pub title: String,
    /// What was measured.
    pub figure: String,
    pub value: String,
    pub source: String,
}

/// How much of their hot data a host's threads are taken to share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Sharing {
    /// Each thread has its own.
    Private,
    /// All threads read the same.
    Shared,
    /// They share what the recorded workers were seen to.
    Measured,
}

impl Generation {
    pub fn matches(&self, model_name: &str) -> bool {
        let model_name = model_name.to_lowercase().replace("(r)", "");
        let mut words = model_name.split_whitespace();
        self.cpu.value.to_lowercase().split_whitespace().all(|wanted| words.any(|word| word == wanted))
    }

    pub fn replaces(&self, other: &Generation) -> bool {
        self.predecessor.as_ref().is_some_and(|name| name.trim().eq_ignore_ascii_case(&other.name))
    }

    /// The caches of one L3 domain, and the proxy's workers in it, which are spread evenly over its cores.
    pub fn domain(&self) -> Option<Domain> {
        let cores = f64::from(self.cores_per_domain.as_ref()?.value);
        let workers = f64::from(self.threads.value) * cores / f64::from(self.cores.value);
        Some(Domain {
            l2_bytes: self.l2_per_core.as_ref()?.value.0 as f64,
            l3_bytes: self.l3_per_domain.as_ref()?.value.0 as f64,
            workers: workers.max(1.0),
            workers_per_core: (workers / cores).max(1.0),
        })
    }

    /// The bytes of L2 and L3 that one thread can use when every worker is busy. It is `None` for
    /// `Sharing::Measured`, or if the profile does not give the caches.
    pub fn cache_bytes(&self, sharing: Sharing) -> Option<u64> {
        let Domain { l2_bytes, l3_bytes, workers, workers_per_core } = self.domain()?;
        match sharing {
            Sharing::Private => Some((l2_bytes / workers_per_core + l3_bytes / workers) as u64),
            Sharing::Shared => Some((l2_bytes + l3_bytes) as u64),
            Sharing::Measured => None,
        }
    }

    /// Compares the cache per thread with another generation's. Measured sharing is treated as private.
    pub fn compare_cache(&self, other: &Generation, sharing: Sharing) -> Ordering {
        let sharing = if sharing == Sharing::Measured { Sharing::Private } else { sharing };
        self.cache_bytes(sharing).cmp(&other.cache_bytes(sharing))
    }

    /// How the latency of this host's memory rises with the bandwidth in use, if the profile says enough.
    pub fn memory(&self) -> Option<MemorySystem> {
        let measured = self.loaded_latency.as_ref().and_then(|curve| MemorySystem::measured(&curve.value));
        measured.or(self.memory_gb_per_s.as_ref().map(|peak| MemorySystem::with_peak(peak.value)))
    }

    pub fn watts(&self) -> Option<f64> {
        self.tdp_watts.as_ref().map(|watts| watts.value)
    }

    pub fn published(&self) -> impl Iterator<Item = Published> {
        self.published.iter().map(|(figure, found)| Published {
            generation: self.name.clone(),
            title: self.title.clone(),
            figure: figure.clone(),
            value: found.value.clone(),
            source: self.sources[&found.source].clone(),
        })
    }

    /// The confirmed values that a host of this generation should have, each with its source. The keys are
    /// those of `Host::facts`.
    pub fn expectations(&self) -> BTreeMap<&str, (String, &str)> {
        fn entry<'g, T>(
            generation: &'g Generation,
            figure: Option<&Figure<T>>,
            to_text: fn(&T) -> String,
        ) -> Option<(String, &'g str)> {
            let figure = figure.filter(|figure| !figure.unconfirmed)?;
            Some((to_text(&figure.value), generation.sources.get(&figure.source)?))
        }
        let size = |size: &Size| bytes(size.0 as f64);
        let hardware = [
            ("cores", entry(self, Some(&self.cores), u32::to_string)),
            ("threads", entry(self, Some(&self.threads), u32::to_string)),
            ("l2", entry(self, self.l2_per_core.as_ref(), size)),
            ("l3", entry(self, self.l3_total.as_ref(), size)),
        ];
        let settings = self
            .expected
            .iter()
            .map(|(name, figure)| (name.as_str(), entry(self, Some(figure), String::clone)));
        hardware.into_iter().chain(settings).filter_map(|(name, found)| Some((name, found?))).collect()
    }

    /// Refuses figures that no server could have, which nearly always come from a wrong unit.
    fn check_possible(&self) -> Result<()> {
        let (cores, threads) = (self.cores.value, self.threads.value);
        ensure!(
            (cores..=cores.saturating_mul(8)).contains(&threads),
            "{cores} cores can't have {threads} threads; give both for the whole host"
        );
        let cores_per_domain = self.cores_per_domain.as_ref().map(|figure| figure.value);
        ensure!(cores_per_domain <= Some(cores), "`cores_per_domain` is over `cores`; correct one");
        let sizes = [
            ("l2_per_core", &self.l2_per_core),
            ("l3_total", &self.l3_total),
            ("l3_per_domain", &self.l3_per_domain),
        ];
        for (name, Size(size)) in
            sizes.into_iter().filter_map(|(name, size)| Some((name, size.as_ref()?.value)))
        {
            ensure!(
                POSSIBLE_CACHE_BYTES.contains(&size),
                "no cache has the {} of `{name}`; give its unit, like \"32 MB\"",
                bytes(size as f64)
            );
        }
        if let Some((domain, total)) = self.l3_per_domain.as_ref().zip(self.l3_total.as_ref()) {
            ensure!(domain.value.0 <= total.value.0, "`l3_per_domain` is over `l3_total`; correct one");
        }
        let [base, boost, watts] = [&self.base_ghz, &self.boost_ghz, &self.tdp_watts]
            .map(|rate| rate.as_ref().map(|rate| rate.value));
        if let Some(ghz) = base.into_iter().chain(boost).find(|ghz| !POSSIBLE_GHZ.contains(ghz)) {
            bail!("no CPU runs at {ghz} GHz; give `base_ghz` and `boost_ghz` in GHz, like 2.4");
        }
        ensure!(
            base.zip(boost).is_none_or(|(base, boost)| base <= boost),
            "`base_ghz` is over `boost_ghz`; swap them"
        );
        ensure!(
            watts.is_none_or(|watts| POSSIBLE_WATTS.contains(&watts)),
            "no CPU has that `tdp_watts`; give it in watts"
        );
        ensure!(
            self.memory_gb_per_s.as_ref().is_none_or(|peak| POSSIBLE_GB_PER_S.contains(&peak.value)),
            "no host has that `memory_gb_per_s`; give it in GB/s, like 460.8"
        );
        ensure!(
            self.loaded_latency.as_ref().is_none_or(|curve| MemorySystem::measured(&curve.value).is_some()),
            "`loaded_latency` needs two or more points, each with its `gb_per_s` and `ns`"
        );
        Ok(())
    }

    /// Whether a figure behind `cache_bytes` is not confirmed.
    pub fn cache_unconfirmed(&self) -> bool {
        [&self.l2_per_core, &self.l3_per_domain].into_iter().flatten().any(|figure| figure.unconfirmed)
            || self.cores_per_domain.as_ref().is_some_and(|figure| figure.unconfirmed)
    }
}

impl Profile for Generation {
    const FOLDER: &str = "hosts";

    fn finish(&mut self, name: &str) -> Result<()> {
        self.name = name.into();
        let counts = [Some(&self.cores), Some(&self.threads), self.cores_per_domain.as_ref()];
        ensure!(counts.iter().flatten().all(|count| count.value > 0), "cores and threads must be at least 1");
        ensure!(!self.cpu.value.trim().is_empty(), "`cpu` must name the CPU, like \"EPYC 9965\"");
        let sizes = [&self.l2_per_core, &self.l3_total, &self.l3_per_domain];
        let rates = [&self.base_ghz, &self.boost_ghz, &self.tdp_watts, &self.memory_gb_per_s];
        let cited = (counts.into_iter().flatten().map(|figure| &figure.source))
            .chain(sizes.into_iter().flatten().map(|figure| &figure.source))
            .chain(rates.into_iter().flatten().map(|figure| &figure.source))
            .chain(self.published.values().chain(self.expected.values()).map(|figure| &figure.source))
            .chain(self.loaded_latency.iter().map(|figure| &figure.source))
            .chain([&self.cpu.source]);
        let compared = self.expected.values().filter_map(|figure| figure.value.strip_prefix("same as "));
        for name in self.expected.keys().map(String::as_str).chain(compared) {
            ensure!(
                Setting::NAMES.contains(&name),
                "unknown setting `{name}` in [expected]; {}",
                did_you_mean(name, Setting::NAMES)
            );
        }
        for source in cited {
            ensure!(self.sources.contains_key(source), "the source `{source}` is missing from [sources]");
        }
        self.check_possible()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profiles::Profiles;

    #[test]
    fn an_impossible_host_is_refused() {
        for (right, wrong, why) in [
            ("\"384 MB\"", "\"1024\"", "give its unit"),
            ("\"384 MB\"", "\"16 MB\"", "over `l3_total`"),
            ("2.25", "2400", "in GHz"),
            ("value = 384", "value = 96", "can't have 96 threads"),
            ("value = 16", "value = 256", "over `cores`"),
            ("value = 500", "value = 0.5", "in watts"),
            ("614.4", "614400000000", "in GB/s"),
            (
                "tdp_watts",
                "loaded_latency = { value = [], source = 'assumed' }\ntdp_watts",
                "two or more points",
            ),
        ] {
            let text = include_str!("../../profiles/hosts/gen13.toml").replace(right, wrong);
            let error = crate::profiles::parse::<Generation>("a.toml".as_ref(), text.as_bytes()).unwrap_err();
            assert!(format!("{error:#}").contains(why), "{wrong}: {error:#}");
        }
    }

    #[test]
    fn a_threads_share_counts_smt() {
        let profiles = Profiles::load(None).unwrap();
        let mib = |name, sharing| {
            profiles.generation(name).unwrap().cache_bytes(sharing).map(|bytes| bytes as f64 / 1048576.0)
        };
        assert_eq!(mib("gen13", Sharing::Private), Some(1.5));
        assert_eq!(mib("gen12", Sharing::Private), Some(6.5));
        assert_eq!(mib("gen12", Sharing::Shared), Some(97.0));
        assert_eq!(mib("core-storage-2020", Sharing::Private), None);
    }
}
