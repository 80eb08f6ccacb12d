//! Host generations.

use super::Profile;
use crate::model::units::parse_size;
use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Figure<T> {
    pub value: T,
    /// A key of the profile's `sources`.
    source: String,
    #[serde(default)]
    unconfirmed: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Size, String> {
        parse_size(&text).map(Size)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Generation {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    /// Words that the CPU's model name holds, in this order.
    pub cpu: Figure<String>,
    pub cores: Figure<u32>,
    pub threads: Figure<u32>,
    l2_per_core: Option<Figure<Size>>,
    l3_total: Option<Figure<Size>>,
    l3_per_domain: Option<Figure<Size>>,
    cores_per_domain: Option<Figure<u32>>,
    base_ghz: Option<Figure<f64>>,
    boost_ghz: Option<Figure<f64>>,
    tdp_watts: Option<Figure<f64>>,
    sources: BTreeMap<String, String>,
}

/// Whether each thread has hot data of its own, or all threads read the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Sharing {
    Private,
    Shared,
}

impl Generation {
    pub fn matches(&self, model_name: &str) -> bool {
        let model_name = model_name.to_lowercase().replace("(r)", "");
        let mut words = model_name.split_whitespace();
        self.cpu.value.to_lowercase().split_whitespace().all(|wanted| words.any(|word| word == wanted))
    }

    /// L2 plus L3 for one running thread, on a busy host.
    pub fn cache_bytes(&self, sharing: Sharing) -> Option<u64> {
        let l2 = self.l2_per_core.as_ref()?.value.0;
        let l3 = self.l3_per_domain.as_ref()?.value.0;
        let threads_per_core = u64::from(self.threads.value.div_ceil(self.cores.value));
        Some(match sharing {
            Sharing::Private => {
                (l2 + l3 / u64::from(self.cores_per_domain.as_ref()?.value)) / threads_per_core
            }
            Sharing::Shared => l2 + l3,
        })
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
        let rates = [&self.base_ghz, &self.boost_ghz, &self.tdp_watts];
        let cited = (counts.into_iter().flatten().map(|figure| &figure.source))
            .chain(sizes.into_iter().flatten().map(|figure| &figure.source))
            .chain(rates.into_iter().flatten().map(|figure| &figure.source))
            .chain([&self.cpu.source]);
        for source in cited {
            ensure!(self.sources.contains_key(source), "the source `{source}` is missing from [sources]");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profiles::Profiles;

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
