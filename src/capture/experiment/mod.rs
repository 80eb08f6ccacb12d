//! Takes cache away from one process, and watches its requests. `docs/sensitivity.md` explains the methods.

mod bins;
mod evict;
mod resctrl;
mod subject;

pub use evict::Evictions;
pub use resctrl::{Allocations, Resctrl, journal};

use super::session::Session;
use crate::model::{Batch, Experiment};
use anyhow::Result;

pub trait Experimenter {
    /// Runs one round and adds what it found, or spends a moment looking for a process that serves requests.
    fn step(&mut self, session: &mut Session, found: &mut Batch) -> Result<()>;

    fn describe(&self) -> Experiment;

    /// Puts back whatever it changed.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
