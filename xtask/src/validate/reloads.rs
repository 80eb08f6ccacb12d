//! The rate of requests that the default mode reads while NGINX reloads each second, against that without
//! reloads. Each is taken over wrk's count in the same run, because the true rate drifts with the host.
//!
//! The clients pause between requests, so the workers have time to spare and the probes do not slow them.

use super::Bench;
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};
use std::time::{Duration, Instant};

const RUNS: usize = 10;
const SECONDS: u64 = 10;

fn rate_over_wrks(bench: &Bench, reloads: bool) -> Result<f64> {
    let mut server = Server::start(Kind::Fl1, 4, Cpus::Any)?;
    let load = Load::with_pause(&server, &[("/ping", 64)], 2 * SECONDS, Some(2))?;
    let load_start = Instant::now();
    let flags = ["record", "-d", &format!("{SECONDS}s"), "-p", &server.pid()];
    let recorder = lab::Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
    let start = Instant::now();
    while reloads && start.elapsed().as_secs() < SECONDS {
        std::thread::sleep(Duration::from_secs(1));
        server.process.signal(libc::SIGHUP);
    }
    recorder.finish()?;
    let true_rate = load.stop_despite_failures()?["/ping"] as f64 / load_start.elapsed().as_secs_f64();
    let found = crate::verdicts::number(&bench.product.read(&bench.file)?, "/routes/0/request_rate")?;
    println!(
        "     {} reloads: {found:.0} a second, and {true_rate:.0} by wrk",
        if reloads { "with" } else { "without" }
    );
    Ok(found / true_rate)
}

pub fn check(bench: &mut Bench) -> Result<()> {
    let ratios = (0..RUNS)
        .map(|_| Ok(rate_over_wrks(bench, true)? / rate_over_wrks(bench, false)?))
        .collect::<Result<Vec<_>>>()?;
    let [least, _, most] = crate::verdicts::spread(&ratios);
    println!("     each pair: {ratios:.2?}");
    bench.verdicts.median("the rate with reloads over that without, at the least", &[least], 0.8..=1.2);
    bench.verdicts.median("the rate with reloads over that without, at the most", &[most], 0.8..=1.2);
    Ok(())
}
