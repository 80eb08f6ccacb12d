//! Resolves the user's choice of target, such as a name or a cgroup, to a set of processes.

use super::container::{ContainerChoice, Containers, LOG_LINKS};
use super::process;
use crate::model::{Container, KubernetesNames, Pid, did_you_mean, suggestion};
use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub enum Selection {
    Pids(Vec<Pid>),
    Name(String),
    Cgroup(PathBuf),
    Containers(ContainerChoice),
    All,
    Command(Vec<OsString>),
}

impl Default for Selection {
    fn default() -> Selection {
        Selection::Pids(Vec::new())
    }
}

impl Selection {
    /// Whether a process can come to match the selection without being forked from one that already does.
    pub fn can_gain_processes(&self) -> bool {
        matches!(self, Selection::Name(_) | Selection::Cgroup(_) | Selection::Containers(_) | Selection::All)
    }

    /// The processes that match now, with their descendants. A command has none until it starts.
    pub fn processes(&self) -> Result<BTreeSet<Pid>> {
        let own = Pid::own();
        let stats = process::all().into_iter().filter_map(|pid| Some((pid, process::stat(pid)?)));
        let live: BTreeMap<_, _> =
            stats.filter(|(pid, stat)| *pid != own && !stat.kernel_thread && !stat.dead).collect();
        let mut selected = BTreeSet::new();
        match self {
            Selection::Command(_) => {}
            Selection::All => selected.extend(live.keys()),
            Selection::Pids(ids) => {
                for id in ids {
                    let pid =
                        process::status_field(id.main_thread(), "Tgid").and_then(|pid| pid.parse().ok());
                    selected.insert(pid.filter(|pid| live.contains_key(pid)).with_context(|| {
                        format!("no such process: {id}; find its PID with `pgrep -a NAME`, or use --name")
                    })?);
                }
            }
            Selection::Name(name) => {
                let named = |&(&pid, stat): &(&Pid, &process::Stat)| {
                    stat.name == *name || process::executable_name(pid).as_ref() == Some(name)
                };
                selected.extend(live.iter().filter(named).map(|(pid, _)| pid));
                let hint = suggestion(name, live.values().map(|stat| &stat.name))
                    .unwrap_or("`ps -e` lists the names".into());
                ensure!(!selected.is_empty(), "no process is named `{name}`; {hint}");
            }
            Selection::Containers(choice) => {
                let containers = Containers::default();
                let contained: Vec<_> =
                    live.keys().filter_map(|&pid| Some((pid, containers.of(pid)?))).collect();
                selected
                    .extend(contained.iter().filter(|(_, found)| choice.admits(found)).map(|(pid, _)| pid));
                ensure!(
                    !selected.is_empty(),
                    why_no_container(choice, contained.iter().map(|(_, found)| found))
                );
            }
            Selection::Cgroup(path) => {
                let under_mount = Path::new("/sys/fs/cgroup").join(path.strip_prefix("/").unwrap_or(path));
                let dir = [path, &under_mount].into_iter().find(|dir| dir.join("cgroup.procs").is_file());
                let dir = dir.with_context(|| {
                    format!("{} is not a cgroup; give a folder under /sys/fs/cgroup", path.display())
                })?;
                cgroup_members(dir, &mut selected);
                selected.retain(|pid| live.contains_key(pid));
                ensure!(
                    !selected.is_empty(),
                    "the cgroup {} has no processes; start one in it",
                    dir.display()
                );
            }
        }
        loop {
            let is_child = |(pid, stat): &(&Pid, &process::Stat)| {
                selected.contains(&stat.parent) && !selected.contains(pid)
            };
            let children: Vec<Pid> = live.iter().filter(is_child).map(|(&pid, _)| pid).collect();
            if children.is_empty() {
                return Ok(selected);
            }
            selected.extend(children);
        }
    }
}

/// The error for a choice that none of the running containers meets.
fn why_no_container<'c>(
    choice: &ContainerChoice,
    running: impl Iterator<Item = &'c Container> + Clone,
) -> String {
    let names: Vec<&KubernetesNames> =
        running.clone().filter_map(|found| found.kubernetes.as_ref()).collect();
    let only_pod = ContainerChoice { container: None, ..choice.clone() };
    let in_pod: Vec<_> =
        running.clone().filter(|found| only_pod.admits(found)).flat_map(Container::labels).collect();
    match &choice.pod {
        _ if running.count() == 0 => {
            "no process is in a container; in a pod, set hostPID to see the host's".into()
        }
        Some(_) if names.is_empty() => {
            format!("no container has a pod's name in {LOG_LINKS}; in a pod, mount the host's folder there")
        }
        Some(pod) if in_pod.is_empty() => {
            let known = names.iter().map(|names| format!("{}/{}", names.namespace, names.pod));
            format!("no pod on this host matches `{pod}`; {}", did_you_mean(pod, known))
        }
        _ => {
            let typed = choice.container.as_deref().unwrap_or_default();
            let known = in_pod.iter().filter(|(label, _)| *label == "container").map(|(_, name)| name);
            format!("no container matches `{typed}`; {}", did_you_mean(typed, known))
        }
    }
}

/// Adds the processes of a cgroup, and of all the cgroups below it.
fn cgroup_members(dir: &Path, selected: &mut BTreeSet<Pid>) {
    let listed = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    selected.extend(listed.lines().filter_map(|line| line.parse::<Pid>().ok()));
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            cgroup_members(&entry.path(), selected);
        }
    }
}
