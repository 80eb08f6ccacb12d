//! A load that runs only in short turns, with the scheduler's account of what it cost the proxy.

use crate::{Load, Server, Totals};
use anyhow::Result;
use std::thread::sleep;
use std::time::Duration;

/// The wait after a turn, which must outlast the slowest route's requests.
const DRAIN: Duration = Duration::from_millis(30);

pub struct Turns<'s> {
    server: &'s Server,
    load: Load,
    cpu_ns: u64,
}

impl<'s> Turns<'s> {
    pub fn new(server: &'s Server, routes: &[(&str, u32)]) -> Result<Turns<'s>> {
        let before_ns = server.process.cpu_ns();
        let mut load = Load::start(server, routes, 300)?;
        sleep(Duration::from_millis(200));
        load.set_running(false);
        sleep(DRAIN);
        Ok(Turns { server, load, cpu_ns: server.process.cpu_ns() - before_ns })
    }

    pub fn take(&mut self, length: Duration) {
        let before_ns = self.server.process.cpu_ns();
        self.load.set_running(true);
        sleep(length);
        self.load.set_running(false);
        sleep(DRAIN);
        self.cpu_ns += self.server.process.cpu_ns() - before_ns;
    }

    /// Returns the proxy's CPU time in all the turns, and the requests that it served in them.
    pub fn finish(self) -> Result<(f64, Totals)> {
        let before_ns = self.server.process.cpu_ns();
        let totals = self.load.stop()?;
        Ok(((self.cpu_ns + self.server.process.cpu_ns() - before_ns) as f64, totals))
    }
}
