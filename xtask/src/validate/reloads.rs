//! The rate of requests that the default mode reads while NGINX reloads each second, against that without
//! reloads.
//!
//! The clients pause between requests, so the workers have time to spare and the probes do not slow them.

use super::Bench;
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};
use std::time::{Duration, Instant};

const RUNS: usize = 10;
const SECONDS: u64 = 10;

fn rate(bench: &Bench, reloads: bool) -> Result<f64> {
    let mut server = Server::start(Kind::Fl1, 4, Cpus::Any)?;
    let _load = Load::with_pause(&server, &[("/ping", 64)], 2 * SECONDS, Some(2))?;
    let flags = ["record", "-d", &format!("{SECONDS}s"), "-p", &server.pid()];
    let recorder = lab::Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
    let start = Instant::now();
    while reloads && start.elapsed().as_secs() < SECONDS {
        std::thread::sleep(Duration::from_secs(1));
        server.process.signal(libc::SIGHUP);
    }
    recorder.finish()?;
    crate::verdicts::number(&bench.product.read(&bench.file)?, "/routes/0/request_rate")
}

pub fn check(bench: &mut Bench) -> Result<()> {
    let ratios =
        (0..RUNS).map(|_| Ok(rate(bench, true)? / rate(bench, false)?)).collect::<Result<Vec<_>>>()?;
    let [least, _, most] = crate::verdicts::spread(&ratios);
    println!("     each pair: {ratios:.2?}");
    bench.verdicts.median("the rate with reloads over that without, at the least", &[least], 0.8..=1.2);
    bench.verdicts.median("the rate with reloads over that without, at the most", &[most], 0.8..=1.2);
    Ok(())
}
