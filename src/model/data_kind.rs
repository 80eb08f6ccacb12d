//! Says what a word of the target's memory belongs to, in the terms of someone who could shrink it.
//!
//! The names of the variants and fields are the file format: add to them, and never rename one.

use super::units::bytes;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DataKind {
    /// Tables, with their array and hash parts.
    LuaTables,
    /// Strings, with the table that interns them.
    LuaStrings,
    /// What the compiler keeps of each trace beside its machine code.
    LuaTraces,
    LuaBytecode,
    /// Closures and their upvalues.
    LuaFunctions,
    /// Coroutines and their stacks.
    LuaCoroutines,
    /// The FFI's data, and userdata.
    LuaCdata,
    /// The blocks from which NGINX allocates for its requests, connections and configuration.
    Pools,
    /// One of NGINX's shared zones, with its name.
    Zone(String),
    /// Shared memory of no known kind.
    SharedMemory,
    /// A global variable. One that has no symbol is known only by its module.
    Static {
        module: String,
        symbol: Option<String>,
    },
    /// A mapped file, with its name.
    File(String),
    Stacks,
    /// A block from `malloc`, with its size rounded up to a power of two. Allocators such as jemalloc put no
    /// header before a block, so the size of theirs is not known.
    Heap {
        most_bytes: Option<u64>,
    },
    /// Machine code.
    Code,
}

impl fmt::Display for DataKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            DataKind::LuaTables => f.write_str("Lua tables"),
            DataKind::LuaStrings => f.write_str("Lua strings"),
            DataKind::LuaTraces => f.write_str("Lua traces"),
            DataKind::LuaBytecode => f.write_str("Lua bytecode"),
            DataKind::LuaFunctions => f.write_str("Lua closures"),
            DataKind::LuaCoroutines => f.write_str("Lua coroutines"),
            DataKind::LuaCdata => f.write_str("Lua cdata"),
            DataKind::Pools => f.write_str("NGINX pools"),
            DataKind::Zone(name) => write!(f, "shared zone {name}"),
            DataKind::SharedMemory => f.write_str("shared memory"),
            DataKind::Static { symbol: Some(symbol), .. } => write!(f, "static {symbol}"),
            DataKind::Static { module, symbol: None } => write!(f, "static data of {module}"),
            DataKind::File(name) => write!(f, "file {name}"),
            DataKind::Stacks => f.write_str("stacks"),
            DataKind::Heap { most_bytes: Some(most) } => {
                write!(f, "heap blocks of up to {}", bytes(*most as f64))
            }
            DataKind::Heap { most_bytes: None } => f.write_str("heap"),
            DataKind::Code => f.write_str("code"),
        }
    }
}
