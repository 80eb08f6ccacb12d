//! Describes this machine and what its kernel offers, mostly from `/sys` and `/proc`, and benchmarks its
//! memory.

mod bandwidth;
pub mod chase;
pub mod clock;
pub mod cpuinfo;
pub mod event_spec;
mod hsmp;
pub mod job_control;
pub mod kernel;
mod loaded_latency;
pub mod measure;
pub mod planted;
pub mod privilege;
pub mod scheduling;
pub mod sensors;
mod settings;
mod topology;

use crate::model::{
    CpuId, Host,
    units::{parse_ranges, ratio},
};
use crate::profiles::Profiles;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The root of `/sys` and `/proc`. Tests point it at a tree shaped like another machine.
#[derive(Clone)]
pub struct Machine {
    root: PathBuf,
}

/// The time of all CPUs since boot, in the clock ticks of `/proc/stat`.
#[derive(Clone, Copy)]
pub struct CpuTicks {
    busy: u64,
    /// The part of `busy` in which a hypervisor ran something else.
    stolen: u64,
    total: u64,
}

impl CpuTicks {
    /// The time that was stolen for each unit of time in which a CPU really worked.
    pub fn steal_rate_since(self, earlier: CpuTicks) -> Option<f64> {
        let stolen = self.stolen.saturating_sub(earlier.stolen);
        ratio(stolen as f64, self.busy.saturating_sub(earlier.busy + stolen) as f64)
    }

    pub fn busy_share_since(self, earlier: CpuTicks) -> Option<f64> {
        ratio(self.busy.saturating_sub(earlier.busy) as f64, self.total.saturating_sub(earlier.total) as f64)
    }
}

impl Machine {
    /// The machine that this process runs on.
    pub fn this() -> Machine {
        Machine::at(Path::new("/"))
    }

    pub fn at(root: &Path) -> Machine {
        Machine { root: root.into() }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub fn read(&self, path: &str) -> Option<String> {
        std::fs::read_to_string(self.path(path)).ok().map(|text| text.trim().to_owned())
    }

    /// The sorted names in a folder, or none if it is absent.
    pub fn names_in(&self, dir: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(dir)).into_iter().flatten().flatten();
        let mut names: Vec<String> =
            entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
        names.sort();
        names
    }

    pub fn cpu_list(&self, path: &str) -> Option<Vec<u32>> {
        parse_ranges(&self.read(path)?)
    }

    pub fn online_cpus(&self) -> Vec<u32> {
        self.cpu_list("sys/devices/system/cpu/online").unwrap_or_default()
    }

    pub fn cpu_id(&self) -> CpuId {
        cpuinfo::cpu_id(&self.read("proc/cpuinfo").unwrap_or_default())
    }

    /// Describes the host. Its server generation is set only if exactly one in `profiles` has this CPU and
    /// this many cores.
    pub fn describe(&self, profiles: &Profiles) -> Host {
        let info = self.read("proc/cpuinfo").unwrap_or_default();
        let model_name = cpuinfo::field(&info, "model name").map(String::from);
        let events = profiles.events_for(&cpuinfo::cpu_id(&info));
        let microarchitecture = (!events.is_generic()).then_some(events.title);
        let mut host = Host {
            name: self.read("proc/sys/kernel/hostname").unwrap_or_default(),
            kernel: self.read("proc/sys/kernel/osrelease").unwrap_or_default(),
            cpu: model_name.or(microarchitecture.clone()).unwrap_or_else(|| "unknown".into()),
            microarchitecture,
            ..topology::read(self)
        };
        host.settings = settings::read(self, &host, &hsmp::Hsmp::open(self));
        if let [only] = candidate_generations(&host, profiles)[..] {
            host.generation = Some(only.into());
        }
        host
    }

    /// Sleeps for `wait`, and returns the share of all the CPUs' time that was in use meanwhile.
    pub fn busy_share(&self, wait: Duration) -> Option<f64> {
        let before = self.cpu_ticks()?;
        std::thread::sleep(wait);
        self.cpu_ticks()?.busy_share_since(before)
    }

    pub fn cpu_ticks(&self) -> Option<CpuTicks> {
        let stat = self.read("proc/stat")?;
        let fields = stat.lines().next()?.split_whitespace().skip(1).take(8);
        let ticks: Vec<u64> = fields.map(str::parse).collect::<Result<_, _>>().ok()?;
        let total: u64 = ticks.iter().sum();
        let (idle, waiting_for_io) = (ticks.get(3)?, ticks.get(4)?);
        Some(CpuTicks { busy: total - idle - waiting_for_io, stolen: *ticks.get(7)?, total })
    }
}

/// The names of the server generations in `profiles` that have the host's CPU model and number of cores.
pub fn candidate_generations<'p>(host: &Host, profiles: &'p Profiles) -> Vec<&'p str> {
    let matching = profiles
        .generations
        .iter()
        .filter(|profile| profile.matches(&host.cpu) && Some(profile.cores.value) == host.cores);
    matching.map(|generation| generation.name.as_str()).collect()
}
