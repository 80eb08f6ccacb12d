//! Defines what a recording keeps of code that had no debug data, so that it can be named later and elsewhere.

use super::ids::BinaryId;
use serde::{Deserialize, Serialize};

/// One build of an executable or a library.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BinaryBuild {
    /// The file's name, which its frames have as their `module`.
    pub name: String,
    /// The GNU build id, in hexadecimal.
    pub build_id: String,
}

impl BinaryBuild {
    /// Whether the build id is one that a linker could have given. The id becomes part of paths and URLs.
    pub fn is_sound(&self) -> bool {
        (4..=128).contains(&self.build_id.len()) && self.build_id.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}

/// An instruction that was on a sampled stack, and whose source line was not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Instruction {
    pub binary: BinaryId,
    /// The instruction's ELF virtual address. A debug file has these, and none of the binary's file offsets.
    pub address: u64,
}
