//! Describes the machine that a recording was made on: its topology, settings, sensors and memory benchmarks.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The machine that a recording was made on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub cpu: String,
    pub microarchitecture: Option<String>,
    /// The name of the server generation whose profile matches the CPU, or null if none does.
    pub generation: Option<String>,
    pub sockets: Option<u32>,
    pub cores: Option<u32>,
    pub threads: Option<u32>,
    /// The size of one core's L2 cache.
    pub l2_bytes: Option<u64>,
    /// The L3 caches at their advertised sizes. A virtual machine often gets much less.
    pub l3_domains: Vec<L3Domain>,
    #[serde(default)]
    pub numa_nodes: Vec<NumaNode>,
    #[serde(default)]
    pub settings: BTreeMap<String, Setting>,
}

impl Host {
    /// The host's known hardware, kernel and settings as text, by name. Hosts are grouped and compared by
    /// these facts.
    pub fn facts(&self) -> BTreeMap<String, String> {
        let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let count = |count: Option<u32>| count.map(|count| count.to_string());
        let size = |size: Option<u64>| size.map(|size| super::units::bytes(size as f64));
        let basic_facts = [
            ("cpu", text(&self.cpu)),
            ("generation", self.generation.clone()),
            ("kernel", text(&self.kernel)),
            ("sockets", count(self.sockets)),
            ("cores", count(self.cores)),
            ("threads", count(self.threads)),
            ("l2", size(self.l2_bytes)),
            ("l3", size(self.l3_bytes())),
        ];
        let settings = self.settings.iter().map(|(name, setting)| (name.as_str(), setting.value.clone()));
        basic_facts
            .into_iter()
            .chain(settings)
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .collect()
    }

    pub fn l3_bytes(&self) -> Option<u64> {
        self.l3_domains.iter().map(|domain| domain.bytes).reduce(u64::saturating_add)
    }
}

/// A firmware or kernel setting that affects performance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Setting {
    pub value: Option<String>,
    /// Why the value is unknown.
    pub reason: Option<String>,
    /// Whether the user supplied the value, so that cachelens did not read it from the host.
    pub given: bool,
}

impl Setting {
    /// The names of all the settings that a host can have.
    pub const NAMES: [&str; 16] = [
        "bios",
        "boost",
        "c_states",
        "determinism",
        "fabric_mhz",
        "governor",
        "huge_pages",
        "memory_encryption",
        "memory_mhz",
        "microcode",
        "numa_per_socket",
        "power_limit_watts",
        "product",
        "smt",
        "transparent_huge_pages",
        "vendor",
    ];

    /// A setting whose value the user supplied.
    pub fn given(value: &str) -> Setting {
        Setting { value: Some(value.into()), reason: None, given: true }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NumaNode {
    pub id: u32,
    pub cpus: Vec<u32>,
}

/// The host's sensor readings over about one second. A reading is null where the host has no such sensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Conditions {
    /// The mean clock frequency of a sample of the CPUs.
    pub mhz: Option<f64>,
    /// The power of all sockets.
    pub watts: Option<f64>,
    /// The temperature of the hottest socket.
    pub celsius: Option<f64>,
}

/// What `host --measure` found. Each list holds repeats of one measurement.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryBench {
    /// The latency of a dependent load in nanoseconds, by the size of the buffer in bytes.
    pub ladder: BTreeMap<u64, Vec<f64>>,
    pub l1_bytes: Option<u64>,
    /// The latency of a load that misses every cache, by the CPU's NUMA node and then by the memory's.
    pub numa: BTreeMap<u32, BTreeMap<u32, Vec<f64>>>,
    /// Bytes a second, for each of the STREAM benchmark's loops.
    pub bandwidth: BTreeMap<String, Vec<f64>>,
    /// The number of threads that ran the STREAM loops.
    pub threads: u32,
    /// The size of each STREAM array.
    pub array_bytes: u64,
    /// The latency of a load from memory as the other CPUs read faster, starting with them idle.
    #[serde(default)]
    pub loaded: Vec<LoadedLatency>,
}

/// One point of the curve of latency against bandwidth.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LoadedLatency {
    /// The bandwidth that the whole host was using.
    pub bytes_per_second: f64,
    pub latency_ns: f64,
}

/// CPUs that share one L3 cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct L3Domain {
    pub id: u32,
    pub bytes: u64,
    pub cpus: Vec<u32>,
}

/// The identity of a CPU model, which decides its PMU event encodings. On Arm, the vendor is the implementer
/// code and the model is the part number.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuId {
    pub vendor: String,
    pub family: u32,
    pub model: u32,
}
