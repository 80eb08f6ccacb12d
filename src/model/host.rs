use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The machine that a recording was made on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub cpu: String,
    pub microarchitecture: Option<String>,
    /// Null when the host is unrecognised.
    pub generation: Option<String>,
    pub sockets: Option<u32>,
    pub cores: Option<u32>,
    pub threads: Option<u32>,
    pub l2_bytes: Option<u64>,
    /// As advertised. A guest often gets much less.
    pub l3_domains: Vec<L3Domain>,
}

/// CPUs that share one L3 cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct L3Domain {
    pub id: u32,
    pub bytes: u64,
    pub cpus: Vec<u32>,
}

/// What decides a CPU's event encodings. On Arm the vendor is the implementer and the model is the part.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuId {
    pub vendor: String,
    pub family: u32,
    pub model: u32,
}
