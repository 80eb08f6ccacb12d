//! What a watch does to its target, while it runs and after it is killed.

use super::{LOAD_SECONDS, PROXIES, Planted, WATCH};
use crate::checks::Bench;
use crate::twins::{ToolClock, Twins};
use crate::validate::RUNS;
use anyhow::Result;
use lab::{DebugRegisters, Hot, Load, Recorder, Server, Shape};
use std::cell::RefCell;

/// A small hot set gets the shortest watches, which cost the most.
const HOT: Hot = Hot::new(Shape::Chase, 1.0);

fn start_watch(bench: &Bench, server: &Server) -> Result<Recorder> {
    let mut command = bench.product.capture(&["sensitivity", "-p", &server.pid()], &bench.file);
    Recorder::start(command.args(WATCH))
}

pub fn overhead(bench: &mut Bench) -> Result<()> {
    let mut ratios = Vec::new();
    for kind in PROXIES {
        let twins = Twins::start(kind, 1, &bench.dir)?;
        twins.both().iter().try_for_each(|twin| HOT.plant(twin).map(drop))?;
        let found = twins.ratios(Hot::ROUTE, RUNS, 10, |twin| {
            let watch = RefCell::new(start_watch(bench, twin)?);
            let clock: ToolClock = Box::new(move || {
                assert!(watch.borrow_mut().process.is_alive(), "the watch ended before the load did");
                0
            });
            Ok(clock)
        })?;
        println!("     {}: {found:.3?}", kind.name());
        ratios.extend(found.into_iter().map(Some));
    }
    bench.verdicts.nine_in_ten("the target's CPU time with `watch` over that without", ratios, 0.0..=1.05);
    Ok(())
}

fn free_registers(tids: &[u32]) -> Vec<usize> {
    tids.iter().map(|&tid| DebugRegisters::take(tid).count()).collect()
}

pub fn killed(bench: &mut Bench) -> Result<()> {
    let mut freed = Vec::new();
    for kind in PROXIES {
        let planted = Planted::start(kind, HOT)?;
        let (_load, tids) =
            (Load::start(&planted.server, Hot::ROUTE, LOAD_SECONDS)?, planted.server.process.threads());
        let before = free_registers(&tids);
        for _ in 0..RUNS {
            let mut watch = start_watch(bench, &planted.server)?;
            watch.freeze_when(|| free_registers(&tids) != before)?;
            watch.process.signal(libc::SIGKILL);
            drop(watch);
            freed.push(free_registers(&tids) == before);
        }
    }
    let (count, of) = (freed.iter().filter(|&&is_free| is_free).count(), freed.len());
    bench.verdicts.count("kills that left every register free", count, of, of..=of);
    Ok(())
}
