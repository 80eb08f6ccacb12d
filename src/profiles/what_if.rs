//! Parses the hosts of `--what-if`: one that has no profile, or a known server generation with other
//! settings. An L3 domain is a set of cores that share an L3 cache.
//!
//! Each host becomes a `Generation` that describes only the cores and cache that the proxy may use.

use super::Profiles;
use super::hosts::{Figure, Generation, POSSIBLE_GB_PER_S, Size};
use crate::model::units::parse_size;
use crate::model::{Amount, did_you_mean};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::collections::BTreeMap;
use std::ops::Range;

/// The keys that describe a host which has no profile.
const HARDWARE_KEYS: [&str; 5] = ["cores", "threads", "l2", "l3", "l3-domains"];
const OTHER_KEYS: [&str; 10] =
    ["name", "base", "workers", "smt", "domains", "cache-lost", "clock", "ipc", "bandwidth", "watts"];
const EXAMPLE: &str = "like cores=256,l2=1MB,l3=512MB or base=gen13,smt=off";
/// The range is wide enough for any two servers, and narrow enough to catch a clock in GHz or a percentage.
const POSSIBLE_SPEEDS: Range<f64> = 0.4..2.01;

/// The values that the user typed, by key.
#[derive(Clone, Debug)]
pub struct WhatIf(BTreeMap<String, String>);

impl WhatIf {
    pub fn parse(text: &str) -> Result<WhatIf, String> {
        let (mut given, keys) = (BTreeMap::new(), [&HARDWARE_KEYS[..], &OTHER_KEYS].concat());
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) =
                pair.split_once('=').ok_or(format!("write `{pair}` as KEY=VALUE, {EXAMPLE}"))?;
            let key = key.trim().to_lowercase().replace('_', "-");
            if !keys.contains(&key.as_str()) {
                return Err(format!("unknown key `{key}`; {}", did_you_mean(&key, keys)));
            } else if given.insert(key.clone(), value.trim().to_owned()).is_some() {
                return Err(format!("`{key}` is given twice; keep one"));
            }
        }
        Ok(WhatIf(given))
    }

    /// A key's value, if it was given. `expected` says what `read` accepts.
    fn value<T>(&self, key: &str, expected: &str, read: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        self.0
            .get(key)
            .map(|text| read(text).with_context(|| format!("`{key}` must be {expected}")))
            .transpose()
    }

    fn count(&self, key: &str) -> Result<Option<u32>> {
        self.value(key, "a whole number above 0", |text| {
            text.parse().ok().filter(|count| (1..1 << 16).contains(count))
        })
    }

    fn size(&self, key: &str) -> Result<Option<u64>> {
        let size = self.0.get(key).map(|text| parse_size(text).map_err(|why| anyhow!(why))).transpose()?;
        ensure!(!matches!(size, Some(1..1024)), "`{key}` is under 1 KiB; give its unit, {EXAMPLE}");
        Ok(size.map(|bytes| bytes.min(1 << 50)))
    }

    fn factor(&self, key: &str) -> Result<Option<f64>> {
        let read = |text: &str| text.trim_end_matches(['x', 'X', '×']).trim().parse().ok();
        self.value(key, "a ratio to the recorded host's from 0.4 to 2, like 1.15", |text| {
            read(text).filter(|factor| POSSIBLE_SPEEDS.contains(factor))
        })
    }

    /// A host that has no profile.
    fn hardware(&self) -> Result<Generation> {
        let missing = |key: &str| format!("`{key}` is missing; write it {EXAMPLE}");
        let cores = self.count("cores")?.context(missing("cores"))?;
        let (domains, threads) =
            (self.count("l3-domains")?.unwrap_or(1), self.count("threads")?.unwrap_or(2 * cores));
        let (l2, l3) = (self.size("l2")?.context(missing("l2"))?, self.size("l3")?.context(missing("l3"))?);
        ensure!(
            threads >= cores && cores % domains == 0,
            "each core needs a thread, and each L3 domain as many cores as the next"
        );
        let mut host = Generation::default();
        (host.cores, host.threads) = (Figure::given(cores), Figure::given(threads));
        host.l2_per_core = Some(Figure::given(Size(l2)));
        host.l3_per_domain = Some(Figure::given(Size(l3 / u64::from(domains))));
        host.cores_per_domain = Some(Figure::given(cores / domains));
        host.title = "what-if".into();
        Ok(host)
    }

    /// A copy of `base` for the other keys to change. Reports compare it with the unchanged `base`.
    fn copy_of(&self, base: &Generation) -> Result<Generation> {
        if let Some(key) = HARDWARE_KEYS.iter().find(|key| self.0.contains_key(**key)) {
            bail!("`{key}` describes a host that has no profile; leave out either it or `base`");
        }
        ensure!(base.domain().is_some(), "the profile of {} does not give its caches", base.name);
        let changes =
            self.0.iter().filter(|(key, _)| *key != "base").map(|(key, value)| format!(" {key}={value}"));
        let mut host = base.clone();
        host.title.extend(changes);
        host.predecessor = Some(base.name.clone());
        host.published.clear();
        Ok(host)
    }

    /// Gives the proxy only some of the L3 domains, and with them their share of the power.
    fn keep_domains(&self, host: &mut Generation) -> Result<()> {
        let Some((kept, cores_each)) = self.count("domains")?.zip(host.cores_per_domain.as_ref()) else {
            return Ok(());
        };
        let all = host.cores.value / cores_each.value;
        ensure!(kept <= all, "`domains` is over the {all} that the host has");
        host.cores.value = kept * cores_each.value;
        host.threads.value = host.threads.value / all * kept;
        host.tdp_watts.iter_mut().for_each(|watts| watts.value *= f64::from(kept) / f64::from(all));
        Ok(())
    }

    fn set_workers(&self, host: &mut Generation) -> Result<()> {
        let is_on = |text: &str| match text.to_lowercase().as_str() {
            "on" | "true" | "yes" => Some(true),
            "off" | "false" | "no" => Some(false),
            _ => None,
        };
        if self.value("smt", "on or off", is_on)? == Some(false) {
            host.threads.value = host.cores.value;
        }
        let (most, workers) = (host.threads.value, self.count("workers")?);
        ensure!(
            workers <= Some(most),
            "`workers` is over the {most} hardware threads that the proxy would have"
        );
        host.threads.value = workers.unwrap_or(most);
        Ok(())
    }

    pub fn host(&self, profiles: &Profiles) -> Result<Generation> {
        let mut host = match self.0.get("base") {
            Some(base) => self.copy_of(profiles.generation(base)?)?,
            None => self.hardware()?,
        };
        let amount = |text: &str, unit| Amount::parse(text)?.in_unit(unit);
        let bandwidth = |text: &str| amount(text, "gb/s").filter(|rate| POSSIBLE_GB_PER_S.contains(rate));
        if let Some(gb_per_s) =
            self.value("bandwidth", "the peak of all channels, like 600GB/s", bandwidth)?
        {
            (host.memory_gb_per_s, host.loaded_latency) = (Some(Figure::given(gb_per_s)), None);
        }
        let watts =
            |text: &str| amount(text, "w").or(text.parse().ok()).filter(|watts| (1.0..1e5).contains(watts));
        host.tdp_watts =
            self.value("watts", "a power, like 500W", watts)?.map(Figure::given).or(host.tdp_watts);
        self.keep_domains(&mut host)?;
        self.set_workers(&mut host)?;
        let share = |text: &str| amount(text, Amount::SHARE).filter(|share| (0.0..=1.0).contains(share));
        let kept_share = 1.0 - self.value("cache-lost", "a share of L3, like 25%", share)?.unwrap_or(0.0);
        host.l3_per_domain
            .iter_mut()
            .for_each(|size| size.value.0 = (size.value.0 as f64 * kept_share) as u64);
        host.speed = [self.factor("clock")?, self.factor("ipc")?].into_iter().flatten().reduce(|a, b| a * b);
        host.title = self.0.get("name").filter(|name| !name.is_empty()).cloned().unwrap_or(host.title);
        (host.name, host.is_what_if) = (host.title.clone(), true);
        ensure!(
            profiles.generation(&host.name).is_err(),
            "there is already a host named `{}`; give this one another name=",
            host.name
        );
        Ok(host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profiles::Sharing;

    fn host(text: &str) -> Result<Generation, String> {
        WhatIf::parse(text)?.host(&Profiles::load(None).unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_what_if_host_is_typed_loosely_and_checked() {
        let typed = host("Cores=192, l2=1 mb,L3=384MiB,l3_domains=12,").unwrap();
        assert_eq!(
            [Sharing::Private, Sharing::Shared].map(|sharing| typed.cache_bytes(sharing)),
            [Some(3 << 19), Some(33 << 20)]
        );
        for (text, why) in [
            ("cors=1", "`cores`?"),
            ("cores=2,l2=1MB", "`l3` is missing"),
            ("cores=0", "above 0"),
            ("cores=2,l2=1,l3=1MB", "unit"),
            ("base=gen31", "unknown generation"),
            ("base=gen13,cores=8", "leave out"),
            ("base=gen13,smt=off,workers=200", "over the 192"),
            ("base=gen13,domains=13", "over the 12"),
            ("base=gen13,cache-lost=25", "like 25%"),
            ("base=gen13,clock=3.7", "like 1.15"),
            ("base=gen13,bandwidth=600", "like 600GB/s"),
            ("base=gen13,name=GEN12", "already"),
        ] {
            assert!(host(text).is_err_and(|error| error.contains(why)), "{text}: {:?}", host(text));
        }
    }

    #[test]
    fn each_way_of_running_gen_13_gives_its_workers_their_cache_and_its_power() {
        for (changes, workers, cache_kib, watts) in [
            ("SMT=Off", 192, 3072, 500.0),
            ("workers=96", 96, 5120, 500.0),
            ("workers=6", 6, 33 << 10, 500.0),
            ("domains=3", 96, 1536, 125.0),
            ("domains=6,workers=96,watts=0.6kW", 96, 3072, 300.0),
            ("cache_lost=25 %,clock=1.1x,bandwidth=500 GB/s", 384, 1280, 500.0),
        ] {
            let host = host(&format!("base=Gen13,{changes}")).unwrap();
            assert_eq!(
                (host.threads.value, host.cache_bytes(Sharing::Private), host.watts()),
                (workers, Some(cache_kib << 10), Some(watts)),
                "{changes}"
            );
        }
    }
}
