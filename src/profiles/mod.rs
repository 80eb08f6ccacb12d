//! Reads `profiles/*/*.toml`: embedded in the binary, and overridden file by file with `--profiles DIR`.

mod events;
mod hosts;
mod policies;
mod proxies;
mod syntax;

pub use events::{EventDef, EventProfile, L3Events};
pub use hosts::{Generation, Published, Sharing};
pub use policies::{Policy, Rule, Within};
pub use proxies::{
    Action, CUSTOM as CUSTOM_PROXY, Key, Probe, Proxy, RouteSource, StackPattern, StatusSource,
};

use crate::model::{CpuId, did_you_mean};
use anyhow::{Context, Result, anyhow, bail, ensure};
use include_dir::{Dir, include_dir};
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;

static EMBEDDED: Dir = include_dir!("$CARGO_MANIFEST_DIR/profiles");
const MAX_FILE_BYTES: u64 = 1 << 20;

/// One kind of profile. Its name is that of its file.
trait Profile: DeserializeOwned {
    const FOLDER: &str;

    /// Takes the name, and checks what the types can't.
    fn finish(&mut self, name: &str) -> Result<()>;
}

pub struct Profiles {
    pub generations: Vec<Generation>,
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
            proxies: load_kind(overrides)?,
            events: load_kind(overrides)?,
            policies: load_kind(overrides)?,
        };
        for generation in &profiles.generations {
            let named = generation.predecessor.as_ref().map(|name| profiles.generation(name.trim()));
            named
                .transpose()
                .with_context(|| format!("bad `predecessor` in the profile of {}", generation.name))?;
        }
        Ok(profiles)
    }

    pub fn generation(&self, name: &str) -> Result<&Generation> {
        self.generations.iter().find(|g| g.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            anyhow!(
                "unknown generation `{name}`; {}",
                did_you_mean(name, self.generations.iter().map(|g| &g.name))
            )
        })
    }

    /// A proxy by its name, or from a file.
    pub fn proxy(&self, name: &str) -> Result<Proxy> {
        named_or_read(name, "proxy", &self.proxies, |proxy| &proxy.name)
    }

    /// A policy by its name, or from a file.
    pub fn policy(&self, name: &str) -> Result<Policy> {
        named_or_read(name, "policy", &self.policies, |policy| &policy.name)
    }

    /// This CPU's events, on top of those that are safe everywhere.
    pub fn events_for(&self, cpu: &CpuId) -> EventProfile {
        let generic = self.events.iter().find(|profile| profile.name == events::GENERIC);
        let generic = generic.expect("the generic profile is embedded");
        let mut chosen = self.events.iter().find(|profile| profile.matches(cpu)).unwrap_or(generic).clone();
        for (name, event) in &generic.events {
            chosen.events.entry(name.clone()).or_insert_with(|| event.clone());
        }
        chosen
    }

    /// The names that mean something on at least one CPU.
    pub fn event_names(&self) -> Vec<&str> {
        let names = self.events.iter().flat_map(|p| p.events.keys().chain(&p.sample).chain(&p.count));
        names.map(String::as_str).collect()
    }
}

fn named_or_read<P: Profile + Clone>(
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

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Reads all profiles of one kind. The user's files come first, so they also win where the first match counts.
fn load_kind<P: Profile>(overrides: Option<&Path>) -> Result<Vec<P>> {
    let mut own = BTreeMap::new();
    if let Some(dir) = overrides.map(|dir| dir.join(P::FOLDER)).filter(|dir| dir.is_dir()) {
        for entry in fs::read_dir(&dir).with_context(|| format!("can't list {}", dir.display()))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
                own.insert(stem(&path), read_file(&path)?);
            }
        }
    }
    let files = EMBEDDED.get_dir(P::FOLDER).into_iter().flat_map(Dir::files);
    let embedded: Vec<P> = files
        .filter(|file| !own.contains_key(&stem(file.path())))
        .map(|file| parse(file.path(), file.contents()))
        .collect::<Result<_>>()?;
    Ok(own.into_values().chain(embedded).collect())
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
        profile.finish(&stem(path))?;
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
