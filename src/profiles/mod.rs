//! Loads the profiles, which are TOML files that describe server generations, proxies, PMU events and
//! pass/fail policies. Those in `profiles/*/*.toml` are embedded in the binary, and `--profiles DIR`
//! overrides them file by file.

mod events;
mod hosts;
mod limits;
mod memory;
mod policies;
mod proxies;
mod syntax;
mod what_if;

pub use events::{EventDef, EventProfile, L3Events};
pub use hosts::{Domain, Generation, Published, Sharing};
pub use memory::MemorySystem;
pub use policies::{Limits, Policy, Rule, WHOLE_RUN};
pub use proxies::{Action, CallEdge, Key, Probe, Proxy, RouteSource, StackPattern, StatusSource, Tasks};
pub use what_if::WhatIf;

use crate::model::{CpuId, MemoryBench, did_you_mean};
use anyhow::{Context, Result, anyhow, bail, ensure};
use include_dir::{Dir, include_dir};
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;

static EMBEDDED: Dir = include_dir!("$CARGO_MANIFEST_DIR/profiles");
/// The largest profile that is read. Real ones have a few KiB, so the limit only stops a wrong file early.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// One kind of profile. Each profile is named after its file.
trait Profile: DeserializeOwned {
    /// The folder under `profiles/` that holds this kind.
    const FOLDER: &str;

    /// Stores the profile's name after parsing, and makes the checks that deserialisation can't.
    fn finish(&mut self, name: &str) -> Result<()>;
}

#[derive(Clone)]
pub struct Profiles {
    pub generations: Vec<Generation>,
    /// The p99 latency within which a generation's requests are counted, if the user gave one.
    pub latency_limit_ns: Option<f64>,
    pub proxies: Vec<Proxy>,
    events: Vec<EventProfile>,
    policies: Vec<Policy>,
}

impl Profiles {
    pub fn load(overrides: Option<&Path>) -> Result<Profiles> {
        if let Some(dir) = overrides {
            let folders = [Generation::FOLDER, Proxy::FOLDER, EventProfile::FOLDER, Policy::FOLDER];
            ensure!(
                folders.iter().any(|folder| dir.join(folder).is_dir()),
                "{} holds no profiles; --profiles takes a folder with one of these in it: {}/",
                dir.display(),
                folders.join("/, ")
            );
        }
        let profiles = Profiles {
            generations: load_kind(overrides)?,
            latency_limit_ns: None,
            proxies: load_kind(overrides)?,
            events: load_kind(overrides)?,
            policies: load_kind(overrides)?,
        };
        for generation in &profiles.generations {
            let predecessor = generation.predecessor.as_ref().map(|name| profiles.generation(name.trim()));
            predecessor
                .transpose()
                .with_context(|| format!("bad `predecessor` in the profile of {}", generation.name))?;
        }
        Ok(profiles)
    }

    pub fn generation(&self, name: &str) -> Result<&Generation> {
        self.generations.iter().find(|generation| generation.name.eq_ignore_ascii_case(name)).ok_or_else(
            || {
                anyhow!(
                    "unknown generation `{name}`; {}",
                    did_you_mean(name, self.generations.iter().map(|generation| &generation.name))
                )
            },
        )
    }

    /// The generation that a fleet is taken to be moving to, which is the one with the most threads.
    pub fn densest_generation(&self) -> Option<&Generation> {
        let with_caches = self.generations.iter().filter(|generation| generation.domain().is_some());
        with_caches.max_by_key(|generation| (generation.threads.value, !generation.is_what_if))
    }

    /// Gives a generation the curve of latency against bandwidth that was measured on one of its hosts.
    pub fn set_loaded_latency(&mut self, name: &str, measured: &MemoryBench) -> Result<()> {
        let Generation { name, cores, .. } = self.generation(name)?.clone();
        let curve = Vec::from_iter(measured.loaded.iter().map(Into::into));
        ensure!(
            MemorySystem::measured(&curve).is_some(),
            "it has no curve of latency against bandwidth; make one with `cachelens host --measure -o FILE`, on two CPUs or more"
        );
        // The curve's end is taken for the most that the host sustains, which fewer CPUs may not reach.
        ensure!(
            measured.threads >= cores.value,
            "it was measured on {} CPUs, and {name} has {} cores; measure on the whole of such a host",
            measured.threads,
            cores.value
        );
        let generation = self.generations.iter_mut().find(|generation| generation.name == name);
        generation
            .into_iter()
            .for_each(|found| found.loaded_latency = Some(hosts::Figure::given(curve.clone())));
        Ok(())
    }

    /// The proxy profile with this name, or else the one in the file at this path.
    pub fn proxy(&self, name: &str) -> Result<Proxy> {
        find_or_read_file(name, "proxy", &self.proxies, |proxy| &proxy.name)
    }

    /// The policy with this name, or else the one in the file at this path.
    pub fn policy(&self, name: &str) -> Result<Policy> {
        find_or_read_file(name, "policy", &self.policies, |policy| &policy.name)
    }

    /// The event profile that matches this CPU, with any generic events that it does not define itself.
    pub fn events_for(&self, cpu: &CpuId) -> EventProfile {
        let generic = self.events.iter().find(|profile| profile.name == events::GENERIC);
        let generic = generic.expect("the generic profile is embedded");
        let mut chosen = self.events.iter().find(|profile| profile.matches(cpu)).unwrap_or(generic).clone();
        for (name, event) in &generic.events {
            chosen.events.entry(name.clone()).or_insert_with(|| event.clone());
        }
        chosen
    }

    /// The names of the events that at least one CPU's profile knows. A name may appear more than once.
    pub fn event_names(&self) -> Vec<&str> {
        let names = self
            .events
            .iter()
            .flat_map(|profile| profile.events.keys().chain(&profile.sample).chain(&profile.count));
        names.map(String::as_str).collect()
    }
}

fn find_or_read_file<P: Profile + Clone>(
    name: &str,
    kind: &str,
    known: &[P],
    name_of: fn(&P) -> &String,
) -> Result<P> {
    match known.iter().find(|profile| name_of(profile).eq_ignore_ascii_case(name)) {
        Some(profile) => Ok(profile.clone()),
        None if name.contains(['/', '.']) || Path::new(name).is_file() => read_file(Path::new(name)),
        None => bail!("unknown {kind} `{name}`; {}", did_you_mean(name, known.iter().map(name_of))),
    }
}

fn profile_name(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Reads all profiles of one kind. The user's come first, so that a search for the first match prefers them.
fn load_kind<P: Profile>(overrides: Option<&Path>) -> Result<Vec<P>> {
    let mut user_profiles = BTreeMap::new();
    if let Some(dir) = overrides.map(|dir| dir.join(P::FOLDER)).filter(|dir| dir.is_dir()) {
        for entry in fs::read_dir(&dir).with_context(|| format!("can't list {}", dir.display()))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
                user_profiles.insert(profile_name(&path), read_file(&path)?);
            }
        }
    }
    let files = EMBEDDED.get_dir(P::FOLDER).into_iter().flat_map(Dir::files);
    let embedded: Vec<P> = files
        .filter(|file| !user_profiles.contains_key(&profile_name(file.path())))
        .map(|file| parse(file.path(), file.contents()))
        .collect::<Result<_>>()?;
    Ok(user_profiles.into_values().chain(embedded).collect())
}

fn read_file<P: Profile>(path: &Path) -> Result<P> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read the profile {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is over 1 MiB, which no profile needs", path.display());
    parse(path, &bytes)
}

fn parse<P: Profile>(path: &Path, bytes: &[u8]) -> Result<P> {
    let parsed = || -> Result<P> {
        let mut profile: P = syntax::parse(bytes)?;
        profile.finish(&profile_name(path))?;
        Ok(profile)
    };
    parsed().with_context(|| format!("bad profile {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::write_tree;

    fn with_file(path: &str, text: &str) -> Result<Profiles> {
        let dir = tempfile::tempdir().unwrap();
        write_tree(dir.path(), [(path, text)]);
        Profiles::load(Some(dir.path()))
    }

    #[test]
    fn a_file_replaces_its_namesake_and_keeps_the_rest() {
        let text = include_str!("../../profiles/hosts/gen13.toml").replace("value = 192", "value = 128");
        let profiles =
            with_file("hosts/Gen13.toml", &format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        assert_eq!(profiles.generation("GEN13").unwrap().cores.value, 128);
        assert_eq!(profiles.generations.len(), 9);
    }

    #[test]
    fn an_unknown_key_is_named_with_its_line() {
        let error = with_file("proxies/mine.toml", "title = 'x'\nprobs = []").err().unwrap();
        let error = format!("{error:#}");
        assert!(
            error.contains("mine.toml")
                && error.contains("line 2")
                && error.contains("`probs`; did you mean `probes`?"),
            "{error}"
        );
    }
}
