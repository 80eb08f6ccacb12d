//! What the hooks that measure every request cost other programs, since they run for the whole host.

use super::CHEAPEST;
use crate::checks::Bench;
use crate::shell::command;
use anyhow::Result;
use lab::{Cpus, Kind, Recorder, Server, Turns};
use std::time::{Duration, Instant};

/// A shared host's speed drifts within a second, so the two sides of a pair take many short turns.
const TURNS: usize = 20;
const PAIRS: usize = 5;

pub fn measure(bench: &mut Bench) -> Result<()> {
    let [watched, neighbour] = [(); 2].map(|()| Server::start(Kind::Fl1, 1, Cpus::Last));
    let (watched, neighbour) = (watched?, neighbour?);
    let flags = ["record", "--budget", "off", "-F", "1", "-d", "10m", "-p", &watched.pid()];
    let mut recorder = Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
    let found = (0..PAIRS).map(|_| of_nginx(&mut recorder, &neighbour)).collect::<Result<Vec<_>>>()?;
    bench.verdicts.median("an unwatched NGINX, beside the hooks over alone", &found, 0.0..=1.02);
    let found = (0..PAIRS).map(|_| of_a_compile(&mut recorder)).collect::<Result<Vec<_>>>()?;
    bench.verdicts.median("a compile, beside the hooks over alone", &found, 0.0..=1.005);
    Ok(())
}

fn of_nginx(recorder: &mut Recorder, neighbour: &Server) -> Result<f64> {
    let mut sides = [Turns::new(neighbour, CHEAPEST)?, Turns::new(neighbour, CHEAPEST)?];
    for side in [0, 1].repeat(TURNS) {
        sides[side].take(Duration::from_millis(80));
        recorder.toggle_probes()?;
    }
    let [hooked, alone] =
        sides.map(|side| side.finish().map(|(cpu_ns, totals)| cpu_ns / totals["/ping"] as f64));
    Ok(hooked? / alone?)
}

/// Compares each side's median time, which a disturbed turn does not move.
fn of_a_compile(recorder: &mut Recorder) -> Result<f64> {
    let mut compile = command("clang");
    compile.args(["-O2", "-S", "-o", "-"]).arg(lab::repository().join("tests/workloads/requests.c"));
    let mut sides = [Vec::new(), Vec::new()];
    for side in [0, 1].repeat(TURNS) {
        let start = Instant::now();
        lab::output(&mut compile)?;
        sides[side].push(start.elapsed().as_secs_f64());
        recorder.toggle_probes()?;
    }
    let [hooked, alone] = sides.map(|seconds| crate::verdicts::spread(&seconds)[1]);
    Ok(hooked / alone)
}
