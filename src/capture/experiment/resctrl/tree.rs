//! Reads and writes the resctrl file system. A group is named by its path below the mount point, so the
//! default group is the empty path.

use super::schemata::Schemata;
use crate::model::units::parse_ranges;
use crate::model::{Tid, Unsupported};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// A mounted resctrl file system that can allocate L3.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resctrl {
    pub(super) root: PathBuf,
}

impl Resctrl {
    pub const USUAL_ROOT: &str = "/sys/fs/resctrl";

    pub fn open(root: &Path) -> Result<Resctrl, Unsupported> {
        let tree = Resctrl { root: std::path::absolute(root).unwrap_or(root.into()) };
        match (tree.fewest_ways(), root.join("info").is_dir()) {
            (Some(_), _) => Ok(tree),
            (None, true) => Err(Unsupported::because("this CPU can't allocate L3")),
            (None, false) if root.is_dir() => Err(Unsupported::new(
                "resctrl is not mounted",
                format!("run `mount -t resctrl resctrl {}`", root.display()),
            )),
            (None, false) => {
                Err(Unsupported::because("this host has no resctrl, as is usual in a virtual machine"))
            }
        }
    }

    /// The fewest ways that a group can be given, which is 0 on AMD and 1 or 2 on Intel.
    pub fn fewest_ways(&self) -> Option<u32> {
        let min_bits = |resource| self.read(Path::new("info").join(resource), "min_cbm_bits")?.parse().ok();
        min_bits("L3").or_else(|| min_bits("L3DATA"))
    }

    pub(super) fn read(&self, group: impl AsRef<Path>, file: &str) -> Option<String> {
        fs::read_to_string(self.root.join(group).join(file)).ok().map(|text| text.trim().into())
    }

    /// Writes one command to a group's file. The kernel takes each write as a whole command, which must end
    /// in a newline.
    pub(super) fn write(&self, group: &Path, file: &str, text: &str) -> io::Result<()> {
        OpenOptions::new().write(true).open(self.root.join(group).join(file))?.write_all(text.as_bytes())
    }

    /// The error for a refused command, with the kernel's own reason.
    pub(super) fn refused(&self, action: &str, error: &io::Error) -> Unsupported {
        let status = self.read("info", "last_cmd_status").filter(|status| status != "ok");
        let why = status.unwrap_or_else(|| error.to_string());
        Unsupported::new(format!("resctrl would not {action}: {why}"), "use --method evict")
    }

    pub(super) fn schemata(&self, group: &Path, file: &str) -> Result<Schemata> {
        let parsed = self.read(group, file).and_then(|text| Schemata::parse(&text));
        parsed.with_context(|| {
            Unsupported::because(format!("can't read {}", self.root.join(group).join(file).display()))
        })
    }

    pub(super) fn tasks(&self, group: &Path) -> Vec<Tid> {
        self.read(group, "tasks").unwrap_or_default().lines().filter_map(|line| line.parse().ok()).collect()
    }

    /// The groups directly inside a folder, which are its subfolders that have a `tasks` file.
    fn groups_in(&self, inside: &Path) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.root.join(inside)).into_iter().flatten().flatten();
        entries
            .map(|entry| inside.join(entry.file_name()))
            .filter(|group| self.root.join(group).join("tasks").is_file())
            .collect()
    }

    /// All control groups, with the default group last.
    pub(super) fn control_groups(&self) -> Vec<PathBuf> {
        self.groups_in(Path::new("")).into_iter().chain([PathBuf::new()]).collect()
    }

    pub(super) fn monitor_groups(&self, control: &Path) -> Vec<PathBuf> {
        self.groups_in(&control.join("mon_groups"))
    }

    /// The group whose allocation a task of the default group gets on this CPU.
    pub(super) fn owner_of_cpu(&self, cpu: u32) -> PathBuf {
        let owns = |group: &PathBuf| {
            self.read(group, "cpus_list")
                .and_then(|list| parse_ranges(&list))
                .is_some_and(|cpus| cpus.contains(&cpu))
        };
        self.control_groups().into_iter().find(owns).unwrap_or_default()
    }

    /// The bytes of L3 that a group holds. It is `None` without monitoring, or while the counter reads
    /// `Unavailable`.
    pub(super) fn occupancy(&self, group: &Path, domain: u32) -> Option<u64> {
        self.read(group, &format!("mon_data/mon_L3_{domain:02}/llc_occupancy"))?.parse().ok()
    }
}
