//! One wrk or h2load for each route, so that each has a count of its own.

use crate::{Cpus, Running, Server, data, repository};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::io::read_to_string;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The requests that the client saw finish, by route.
pub type Totals = BTreeMap<String, u64>;

pub struct Load(Vec<(String, Running)>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    Http1OverTls,
    /// One connection, with a stream in place of each of HTTP/1's connections.
    Http2,
}

/// Whether a failed request is an error.
#[derive(Clone, Copy, PartialEq)]
enum Failures {
    Forbidden,
    Allowed,
}

fn wrk(url: &str, connections: u32, seconds: u64, pause_ms: Option<u32>) -> Command {
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", &format!("-c{connections}"), &format!("-d{seconds}s"), "--timeout", "30s", "-s"]);
    wrk.arg(repository().join("tests/lab/load.lua")).args([url, &data::ZONES.to_string()]);
    wrk.args(pause_ms.map(|ms| ms.to_string()));
    wrk
}

fn h2load(url: &str, streams: u32, seconds: u64) -> Command {
    let mut h2load = Command::new("h2load");
    h2load.args([
        "-H",
        ":authority: zone1.example",
        "-m",
        &streams.to_string(),
        "-D",
        &seconds.to_string(),
        url,
    ]);
    h2load
}

/// The numbers of requests that finished and that failed, from a line of wrk's script or of h2load.
fn parse_totals(line: &str) -> Option<(&str, &str)> {
    let before = |word| line.split_once(word)?.0.rsplit(' ').next();
    line.strip_prefix("totals ")
        .map_or_else(|| before(" succeeded").zip(before(" failed")), |rest| rest.split_once(' '))
}

impl Load {
    /// Each route comes with its number of connections.
    pub fn start(server: &Server, routes: &[(&str, u32)], seconds: u64) -> Result<Load> {
        Load::with_pause(server, routes, seconds, None)
    }

    /// With a pause, in milliseconds, each connection waits that long before its next request.
    pub fn with_pause(
        server: &Server,
        routes: &[(&str, u32)],
        seconds: u64,
        pause: Option<u32>,
    ) -> Result<Load> {
        let origin = format!("http://{}", server.address);
        Load::of(routes, |route, connections| wrk(&format!("{origin}{route}"), connections, seconds, pause))
    }

    pub fn over(protocol: Protocol, server: &Server, routes: &[(&str, u32)], seconds: u64) -> Result<Load> {
        if protocol == Protocol::Http1 {
            return Load::start(server, routes, seconds);
        }
        let origin = format!("https://{}", server.secure.context("the server has no TLS")?);
        Load::of(routes, |route, connections| match protocol {
            Protocol::Http2 => h2load(&format!("{origin}{route}"), connections, seconds),
            _ => wrk(&format!("{origin}{route}"), connections, seconds, None),
        })
    }

    fn of(routes: &[(&str, u32)], client: impl Fn(&str, u32) -> Command) -> Result<Load> {
        let start = |&(route, connections): &(&str, u32)| {
            let mut client = client(route, connections);
            Ok((route.to_owned(), Running::start(client.stdout(Stdio::piped()), Cpus::First, libc::SIGKILL)?))
        };
        Ok(Load(routes.iter().map(start).collect::<Result<_>>()?))
    }

    /// Freezes the clients or thaws them, so that two loads can take turns faster than the machine's speed
    /// drifts.
    pub fn set_running(&mut self, running: bool) {
        self.0
            .iter_mut()
            .for_each(|(_, wrk)| wrk.signal(if running { libc::SIGCONT } else { libc::SIGSTOP }));
    }

    fn interrupt(&mut self) {
        self.0.iter_mut().for_each(|(_, wrk)| wrk.signal(libc::SIGINT));
        self.set_running(true);
    }

    /// Ends the load early.
    pub fn stop(mut self) -> Result<Totals> {
        self.interrupt();
        self.finish()
    }

    /// Like `stop`, for a server that may have closed connections, as NGINX does when it reloads.
    pub fn stop_despite_failures(mut self) -> Result<Totals> {
        self.interrupt();
        self.totals(Failures::Allowed)
    }

    /// Waits for the time to be up. Any failed request is an error.
    pub fn finish(self) -> Result<Totals> {
        self.totals(Failures::Forbidden)
    }

    fn totals(self, failures: Failures) -> Result<Totals> {
        let finish = |(route, mut wrk): (String, Running)| {
            let text = read_to_string(wrk.child.stdout.take().context("wrk has no output")?)?;
            wrk.wait(Duration::from_secs(5))?;
            let totals = text.lines().find_map(parse_totals);
            let (requests, failed) = totals.with_context(|| format!("wrk gave no totals:\n{text}"))?;
            ensure!(
                failed == "0" || failures == Failures::Allowed,
                "{failed} requests for {route} failed:\n{text}"
            );
            Ok((route, requests.parse()?))
        };
        self.0.into_iter().map(finish).collect()
    }

    /// Sends requests until LuaJIT's heap has reached its size, before which it takes page faults of its own.
    pub fn warm_up(server: &Server, workers: u64) -> Result<()> {
        const REQUESTS_FOR_A_WORKER: u64 = 4000;
        let mut served = 0;
        while served < workers * REQUESTS_FOR_A_WORKER {
            let seconds = if crate::is_emulated() { 5 } else { 1 };
            served +=
                Load::run(server, &[("/faults", 32), ("/ping", 32)], seconds)?.values().sum::<u64>().max(1);
        }
        Ok(())
    }

    pub fn run(server: &Server, routes: &[(&str, u32)], seconds: u64) -> Result<Totals> {
        Load::start(server, routes, seconds)?.finish()
    }
}
