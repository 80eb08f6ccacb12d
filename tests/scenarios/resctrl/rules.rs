//! resctrl as Documentation/arch/x86/resctrl.rst describes it: groups, their files, and what each refuses.

use std::collections::BTreeMap;
use std::fs;

pub const WAY_BYTES: u64 = 2 << 20;
const ALL_WAYS: u64 = 0xffff;
/// What a group holds of a domain at most, whatever its mask allows, since its neighbours fill the same ways.
pub const MOST_HELD_BYTES: u64 = 6 * WAY_BYTES;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    /// The allocation for each resource and domain.
    pub schemata: BTreeMap<(String, u32), u64>,
    /// The bytes that the group holds in each domain.
    occupancy: BTreeMap<u32, u64>,
    pub exclusive: bool,
    pub cpus: String,
    pub monitor_groups: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Resctrl {
    /// AMD allows empty masks and gaps in them.
    pub amd: bool,
    pub cdp: bool,
    pub domains: Vec<u32>,
    pub most_groups: usize,
    /// Occupancy stays above any limit, as when nothing replaces the old lines.
    pub stuck: bool,
    /// The default group's name is empty.
    pub groups: BTreeMap<String, Group>,
    /// The control group and monitor group of each task that is not in the default.
    pub tasks: BTreeMap<u32, (String, Option<String>)>,
}

pub enum Node {
    Folder(Vec<String>),
    File(String),
}

/// The error number, and the text for `info/last_cmd_status`.
pub type Refusal = (i32, String);

fn invalid(why: impl Into<String>) -> Refusal {
    (libc::EINVAL, why.into())
}

fn folder(names: &[&str]) -> Option<Node> {
    Some(Node::Folder(names.iter().map(|&name| name.into()).collect()))
}

fn all_tasks() -> Vec<u32> {
    let numbered = |dir: String| {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok())
    };
    numbered("/proc".into()).flat_map(|pid| numbered(format!("/proc/{pid}/task"))).collect()
}

impl Resctrl {
    /// A file system with this machine's own L3 domains, and one more after a gap in their ids.
    pub fn new(amd: bool, cdp: bool) -> Resctrl {
        let id = |cpu| {
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/cache/index3/id"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let mut domains: Vec<u32> = (0..1024).filter_map(id).chain([0]).collect();
        domains.sort();
        domains.dedup();
        domains.push(domains[domains.len() - 1] + 4);
        let (groups, tasks) = Default::default();
        let mut tree = Resctrl { amd, cdp, domains, most_groups: 16, stuck: false, groups, tasks };
        tree.make("").expect("it is empty");
        tree
    }

    fn caches(&self) -> &'static [&'static str] {
        if self.cdp { &["L3CODE", "L3DATA"] } else { &["L3"] }
    }

    /// The cache ways that a task's data may use, in the domain where it has the fewest.
    pub fn ways_of(&self, tid: u32) -> u32 {
        self.domains.iter().map(|&id| self.ways_in(id, tid)).min().unwrap_or(0)
    }

    pub fn ways_in(&self, domain: u32, tid: u32) -> u32 {
        let group = &self.groups[self.tasks.get(&tid).map_or("", |place| &place.0)];
        group.schemata[&(self.caches()[usize::from(self.cdp)].into(), domain)].count_ones()
    }

    fn table(&self, group: &Group, cache: fn(u64) -> String) -> String {
        let line = |name: &str| {
            let value = |id: u32| group.schemata[&(name.into(), id)];
            let pair = |&id: &u32| {
                format!("{id}={}", if name == "MB" { format!("{:4}", value(id)) } else { cache(value(id)) })
            };
            format!("{name:>6}:{}\n", self.domains.iter().map(pair).collect::<Vec<_>>().join(";"))
        };
        self.caches().iter().copied().chain(["MB"]).map(line).collect()
    }

    fn list(&self, wanted: impl Fn(&str, Option<&str>) -> bool) -> Option<Node> {
        let is_in = |tid: &u32| {
            self.tasks.get(tid).map_or(wanted("", None), |place| wanted(&place.0, place.1.as_deref()))
        };
        Some(Node::File(all_tasks().into_iter().filter(is_in).map(|tid| format!("{tid}\n")).collect()))
    }

    /// The control group that a path is in, and the rest of the path.
    fn split<'p>(&self, path: &'p str) -> (&'p str, Vec<&'p str>) {
        let mut parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        (
            if parts.first().is_some_and(|name| self.groups.contains_key(*name)) {
                parts.remove(0)
            } else {
                ""
            },
            parts,
        )
    }

    pub fn look(&self, path: &str, status: &str) -> Option<Node> {
        const FILES: [&str; 7] = ["tasks", "cpus_list", "schemata", "size", "mode", "mon_groups", "mon_data"];
        let (name, rest) = self.split(path);
        let (group, file) = (&self.groups[name], |text: &str| Some(Node::File(format!("{text}\n"))));
        let monitors = |found: &str| group.monitor_groups.iter().any(|known| known == found);
        let domain = |found: &str| self.domains.iter().copied().find(|id| format!("mon_L3_{id:02}") == found);
        match rest[..] {
            [] if name.is_empty() => folder(
                &self
                    .groups
                    .keys()
                    .skip(1)
                    .map(String::as_str)
                    .chain(FILES)
                    .chain(["info"])
                    .collect::<Vec<_>>(),
            ),
            [] => folder(&FILES),
            ["info"] if name.is_empty() => folder(&[self.caches(), &["last_cmd_status"]].concat()),
            ["info", "last_cmd_status"] => file(status),
            ["info", cache] if self.caches().contains(&cache) => folder(&["cbm_mask", "min_cbm_bits"]),
            ["info", _, "cbm_mask"] => file("ffff"),
            ["info", _, "min_cbm_bits"] => file(if self.amd { "0" } else { "1" }),
            ["tasks"] => self.list(|control, _| control == name),
            ["cpus_list"] => file(&group.cpus),
            ["mode"] => file(if group.exclusive { "exclusive" } else { "shareable" }),
            ["schemata"] => Some(Node::File(self.table(group, |mask| format!("{mask:04x}")))),
            ["size"] => Some(Node::File(
                self.table(group, |mask| (u64::from(mask.count_ones()) * WAY_BYTES).to_string()),
            )),
            ["mon_groups"] => Some(Node::Folder(group.monitor_groups.clone())),
            ["mon_groups", monitor] if monitors(monitor) => folder(&["tasks"]),
            ["mon_groups", monitor, "tasks"] => {
                self.list(|control, found| control == name && found == Some(monitor))
            }
            ["mon_data"] => {
                Some(Node::Folder(self.domains.iter().map(|id| format!("mon_L3_{id:02}")).collect()))
            }
            ["mon_data", id] if domain(id).is_some() => folder(&["llc_occupancy"]),
            ["mon_data", id, "llc_occupancy"] => file(&group.occupancy[&domain(id)?].to_string()),
            _ => None,
        }
    }

    /// Lets time pass, if `path` is a counter of occupancy. A narrower mask evicts nothing: the group's lines leave
    /// only as its neighbours fill the ways, and they come back only as it misses.
    pub fn age(&mut self, path: &str) {
        let (name, rest) = self.split(path);
        if rest.last() != Some(&"llc_occupancy") || self.stuck {
            return;
        }
        let cache = self.caches()[0];
        let Some(Group { schemata, occupancy, .. }) = self.groups.get_mut(name) else { return };
        for (&id, held) in occupancy {
            let allowed = u64::from(schemata[&(cache.into(), id)].count_ones()) * WAY_BYTES;
            *held = (*held + 2 * allowed.min(MOST_HELD_BYTES)) / 3;
        }
    }

    pub fn make(&mut self, name: &str) -> Result<(), Refusal> {
        if name.contains('/') {
            return Err((libc::EPERM, "ok".into()));
        } else if self.groups.len() == self.most_groups {
            return Err((libc::ENOSPC, "Out of CLOSIDs".into()));
        }
        let mut group = Group::default();
        for &id in &self.domains {
            group.schemata.insert(("MB".into(), id), 100);
            group.occupancy.insert(id, MOST_HELD_BYTES);
            for &cache in self.caches() {
                let key = (cache.to_owned(), id);
                let taken = self
                    .groups
                    .values()
                    .filter(|other| other.exclusive)
                    .fold(0, |all, other| all | other.schemata[&key]);
                group.schemata.insert(key, ALL_WAYS & !taken);
            }
        }
        self.groups.insert(name.into(), group);
        Ok(())
    }

    /// Removes a group. Its tasks fall to the default group, not to the one that they came from.
    pub fn remove(&mut self, name: &str) -> Result<(), Refusal> {
        self.tasks.retain(|_, place| place.0 != name);
        self.groups.remove(name).map(drop).ok_or((libc::EPERM, "ok".into()))
    }

    pub fn write(&mut self, path: &str, text: &str) -> Result<(), Refusal> {
        let (name, rest) = self.split(path);
        match rest[..] {
            ["schemata"] => self.allocate(name, text.strip_suffix('\n').ok_or(invalid("ok"))?),
            ["tasks"] | ["mon_groups", _, "tasks"] => {
                let tid = text.trim().parse().map_err(|_| invalid("Task list parsing error"))?;
                let monitor = rest.get(1).map(|&monitor| monitor.to_owned());
                if !all_tasks().contains(&tid) {
                    return Err((libc::ESRCH, format!("No task {tid}")));
                } else if monitor.is_some() && self.tasks.get(&tid).map_or("", |place| &place.0) != name {
                    return Err(invalid("Can't move task to different control group"));
                }
                self.tasks.insert(tid, (name.into(), monitor));
                self.tasks.retain(|_, place| *place != (String::new(), None));
                Ok(())
            }
            _ => Err((libc::EACCES, "ok".into())),
        }
    }

    /// Applies a write to `schemata`, either whole or not at all.
    fn allocate(&mut self, name: &str, text: &str) -> Result<(), Refusal> {
        let mut schemata = self.groups[name].schemata.clone();
        for line in text.lines() {
            let (resource, pairs) = line.trim().split_once(':').ok_or(invalid("Missing ':'"))?;
            for pair in pairs.split(';') {
                let (id, value) = pair.split_once('=').ok_or(invalid("Missing '='"))?;
                let key = (resource.to_owned(), id.parse().map_err(|_| invalid("Non-numeric domain"))?);
                let mask = u64::from_str_radix(value.trim(), if resource == "MB" { 10 } else { 16 })
                    .map_err(|_| invalid("Bad value"))?;
                let owns = |(other, group): (&String, &Group)| {
                    other != name && group.exclusive && group.schemata[&key] & mask != 0
                };
                match resource {
                    _ if !schemata.contains_key(&key) => {
                        return Err(invalid(format!("Unknown resource or domain {key:?}")));
                    }
                    "MB" => {}
                    _ if mask > ALL_WAYS || mask == 0 && !self.amd => {
                        return Err(invalid("Mask out of range"));
                    }
                    _ if !self.amd
                        && (mask >> mask.trailing_zeros()).trailing_ones() != mask.count_ones() =>
                    {
                        return Err(invalid(format!("The mask {mask:x} has non-consecutive 1-bits")));
                    }
                    _ if self.groups.iter().any(owns) => {
                        return Err(invalid("Overlaps with exclusive group"));
                    }
                    _ => {}
                }
                schemata.insert(key, mask);
            }
        }
        self.groups.entry(name.into()).or_default().schemata = schemata;
        Ok(())
    }
}
