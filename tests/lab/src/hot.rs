//! Plants hot data in a running proxy with one worker. Its route `/hot` then uses that data.

use crate::{Server, get};
use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Dependent look-ups at random, in data that lies together.
    Chase,
    /// The same, in data that is spread through the cold heap.
    Scattered,
    /// The same as `Chase`, with the popularity of an item falling as its rank.
    Zipf,
    /// The same as `Chase`, in one word of every fifth line.
    Sparse,
    /// The next 64 KiB in order of address. The size must be a multiple of that.
    Scan,
}

#[derive(Clone, Copy, Debug)]
pub struct Hot {
    pub shape: Shape,
    pub mib: f64,
    /// More data of the same kind, which `/hot` never touches. On Pingora, `/tenants` uses all of it in turn.
    pub cold_mib: f64,
}

impl Hot {
    pub const ROUTE: &[(&str, u32)] = &[("/hot", 8)];

    pub const fn new(shape: Shape, mib: f64) -> Hot {
        Hot { shape, mib, cold_mib: 0.0 }
    }

    /// Returns the bytes that are really hot, which in Lua depend on where the allocator put them.
    pub fn plant(self, server: &Server) -> Result<f64> {
        let [bytes, cold_bytes] = [self.mib, self.cold_mib].map(|mib| (mib * 1_048_576.0) as u64);
        let path = format!("/plant/{:?}/{bytes}/{cold_bytes}", self.shape).to_lowercase();
        let body = get(server.address, "lab", &path)?.body;
        body.trim().parse().with_context(|| format!("{path} gave {body}"))
    }
}

impl std::fmt::Display for Hot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:?} of {} MiB", self.shape, self.mib)?;
        if self.cold_mib > 0.0 { write!(f, " in {}", self.cold_mib) } else { Ok(()) }
    }
}
