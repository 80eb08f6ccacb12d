//! Provides the workloads that `benches/` times. Most run on a simulated host of 384 threads that serves a
//! million requests a second.

use crate::analysis::{Filter, Profile, Report};
use crate::capture::replay::Replay;
use crate::host::clock::thread_cpu_ns;
use crate::model::{Batch, Interner, RouteId, Sample, Stack, Window};
use crate::profiles::Profiles;
use crate::render::{self, flamegraph};
use crate::store::{Writer, read, read_all};
use anyhow::Result;
use criterion::{BatchSize, Criterion};
use std::cell::RefCell;
use std::path::Path;

/// Records `seconds` of simulated traffic into `file`. Returns the share of one core that cachelens's
/// user-space work took, without the time spent making the traffic up.
pub fn replay(seconds: u32, file: &Path) -> Result<f64> {
    let mut replay = Replay::default();
    let mut writer = Writer::create(file, true)?;
    let mut spent_ns = 0;
    for second in 1..=seconds {
        replay.fill();
        let before_ns = thread_cpu_ns();
        writer.write(&Batch { last: second == seconds, ..replay.batch() })?;
        spent_ns += thread_cpu_ns() - before_ns;
    }
    writer.keep().map(|()| spent_ns as f64 / 1e9 / f64::from(seconds))
}

/// Returns the CPU time, in seconds, to read a recording, analyse it and format its text report.
pub fn report(file: &Path) -> Result<f64> {
    let before_ns = thread_cpu_ns();
    let report = Report::new(&read_all(&[file.into()])?, &Profiles::load(None)?);
    std::hint::black_box(render::report::full(&report).terminal(false));
    Ok((thread_cpu_ns() - before_ns) as f64 / 1e9)
}

/// Times each stage of the work on one second's data.
pub fn hot_paths(file: &Path) -> Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let simulator = RefCell::new(Replay::default());
    let fill = || simulator.borrow_mut().fill();
    fill();
    criterion.bench_function("decode the ring", |bench| bench.iter(|| simulator.borrow().decode()));
    criterion.bench_function("symbolise", |bench| bench.iter(|| simulator.borrow_mut().receive()));
    criterion.bench_function("merge histograms", |bench| {
        bench.iter_batched(
            fill,
            |()| simulator.borrow().merge(&mut Window::default()),
            BatchSize::PerIteration,
        )
    });

    replay(1, file)?;
    let files = read_all(&[file.into()])?;
    let profiles = Profiles::load(None)?;
    let report = Report::new(&files, &profiles);
    let profile = Profile::new(&[&files[0]], &Filter::default())?;
    criterion.bench_function("decode a file", |bench| bench.iter(|| read_all(&[file.into()])));
    criterion.bench_function("analyse", |bench| bench.iter(|| Report::new(&files, &profiles)));
    criterion.bench_function("render a flamegraph", |bench| {
        bench.iter(|| flamegraph::svg(&profile, "", &Default::default()))
    });
    criterion.bench_function("render a page", |bench| bench.iter(|| render::report::html(&report)));
    criterion.final_summary();
    Ok(())
}

/// Writes a recording for each host of a simulated fleet in which one vendor's hosts are 7% slower. Each
/// host gets its own random tenth of the samples of the recording at `real`.
pub fn simulate_fleet(hosts: usize, real: &Path, dir: &Path) -> Result<()> {
    let (real, mut random) = (read(real)?, fastrand::Rng::with_seed(1));
    for (number, mut host) in crate::simulation::fleet(hosts, 1, 1.07).into_iter().enumerate() {
        let route_count = host.routes.len() as u32;
        let with_valid_route = |sample: &Sample| Sample {
            route: sample.route.map(|route| RouteId(route.0 % route_count)),
            ..sample.clone()
        };
        host.meta.events = real.meta.events.clone();
        host.frames = real.frames.clone();
        host.threads = real.threads.clone();
        host.regions = real.regions.clone();
        host.samples = random
            .choose_multiple(&real.samples, real.samples.len() / 10)
            .into_iter()
            .map(with_valid_route)
            .collect();
        let mut stacks = Interner::default();
        for sample in &mut host.samples {
            sample.stack =
                stacks.intern(Stack { instructions: Vec::new(), ..real.stacks[sample.stack].clone() });
        }
        host.stacks = stacks.take_new();
        std::fs::write(dir.join(format!("{number}.clens")), Writer::whole(host)?)?;
    }
    Ok(())
}
