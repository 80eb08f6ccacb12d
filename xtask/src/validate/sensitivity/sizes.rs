//! The working set, against hot data of a known size inside each proxy.

use super::{BRIEF_WATCH, LOAD_SECONDS, MIB, PROXIES, Planted, Run, WATCH};
use crate::checks::Bench;
use crate::validate::RUNS;
use crate::verdicts::spread;
use anyhow::Result;
use lab::{Hot, Kind, Load, Shape, Workload};

/// The control: the same route does the same work, on a single item.
const UNPLANTED: Hot = Hot::new(Shape::Chase, 0.0);
const SIZES_MIB: [f64; 5] = [1.0, 3.0, 6.0, 12.0, 24.0];
const IN_A_COLD_HEAP: [Hot; 2] = [
    Hot { shape: Shape::Chase, mib: 4.0, cold_mib: 200.0 },
    Hot { shape: Shape::Scattered, mib: 4.0, cold_mib: 200.0 },
];

/// One run of planted data, beside the truth.
struct Sized {
    /// The increase in the working set over the control, divided by the planted size.
    increase: f64,
    holds_truth: bool,
    width: f64,
}

/// Each run is of a new process, and comes with the bytes that were planted in it.
fn runs(bench: &Bench, kind: Kind, hot: Hot, flags: &[&str]) -> Result<Vec<(Run, f64)>> {
    let once = |turn: usize| {
        let planted = Planted::start(kind, hot)?;
        Ok((planted.run_saturated(bench, &turn.to_string(), flags)?, planted.bytes))
    };
    (0..RUNS).map(once).collect()
}

fn sized(bench: &Bench, kind: Kind, hot: Hot, unplanted_bytes: f64) -> Result<Vec<Sized>> {
    let runs = runs(bench, kind, hot, WATCH)?;
    let size = |(run, bytes): &(Run, f64)| Sized {
        increase: (run.size("value") - unplanted_bytes) / bytes,
        holds_truth: (run.size("low")..=run.size("high")).contains(&(unplanted_bytes + bytes)),
        width: run.size("high") / run.size("low"),
    };
    let sizes: Vec<Sized> = runs.iter().map(size).collect();
    println!(
        "     {hot}: {:.2?} of the truth, widths {:.2?}, in {:.0?} s",
        sizes.iter().map(|size| size.increase).collect::<Vec<_>>(),
        sizes.iter().map(|size| size.width).collect::<Vec<_>>(),
        runs.iter().map(|(run, _)| run.seconds()).collect::<Vec<_>>(),
    );
    Ok(sizes)
}

fn check(bench: &mut Bench, kind: Kind) -> Result<()> {
    let unplanted: Vec<f64> =
        runs(bench, kind, UNPLANTED, BRIEF_WATCH)?.iter().map(|(run, _)| run.size("value")).collect();
    let [low, unplanted_bytes, high] = spread(&unplanted);
    println!("     unplanted: {:.2} MiB (runs {:.2} to {:.2})", unplanted_bytes / MIB, low / MIB, high / MIB);
    let alone = SIZES_MIB.map(|mib| Hot::new(Shape::Chase, mib));
    for (what, cases, error) in [("1 to 24 MiB", &alone[..], 0.15), ("4 MiB in 200", &IN_A_COLD_HEAP, 0.2)] {
        let mut sizes = Vec::new();
        for &hot in cases {
            sizes.extend(sized(bench, kind, hot, unplanted_bytes)?);
        }
        let (verdicts, name) = (&mut bench.verdicts, |figure| format!("{}, {what}, {figure}", kind.name()));
        let increases = sizes.iter().map(|size| Some(size.increase));
        verdicts.nine_in_ten(&name("increase over the truth"), increases, 1.0 - error..=1.0 + error);
        verdicts.mostly(&name("the interval holds the truth"), sizes.iter().map(|size| size.holds_truth));
        verdicts.nine_in_ten(
            &name("width of the interval"),
            sizes.iter().map(|size| Some(size.width)),
            1.0..=1.6,
        );
    }
    Ok(())
}

pub fn nginx(bench: &mut Bench) -> Result<()> {
    check(bench, Kind::Fl1)
}

pub fn pingora(bench: &mut Bench) -> Result<()> {
    check(bench, Kind::Fl2)
}

/// The neighbour shares the proxy's CPU, so it empties L1 and L2 as well as L3.
pub fn steadiness(bench: &mut Bench) -> Result<()> {
    const PAUSE_MS: u32 = 1;
    let neighbour = Workload::build("requests")?;
    for kind in PROXIES {
        let (mut quiet, mut thrashed, mut halved, mut loads) = (vec![], vec![], vec![], vec![]);
        for turn in 0..RUNS {
            let planted = Planted::start(kind, Hot::new(Shape::Chase, 3.0))?;
            let rate = |load: Result<Load>| anyhow::Ok(load?.finish()?["/hot"] as f64);
            quiet.push(planted.run_saturated(bench, &format!("quiet {turn}"), BRIEF_WATCH)?.size("value"));

            let thrasher = neighbour.start(&["scan", &(128 << 20).to_string()])?;
            thrashed
                .push(planted.run_saturated(bench, &format!("thrashed {turn}"), BRIEF_WATCH)?.size("value"));
            drop(thrasher);

            // With a pause, the rate is nearly in proportion to the connections. Two trials find half of the
            // full rate.
            let paused = |connections: f64, seconds| {
                Load::with_pause(
                    &planted.server,
                    &[("/hot", connections.round() as u32)],
                    seconds,
                    Some(PAUSE_MS),
                )
            };
            let (full_rate, mut connections) = (rate(Load::start(&planted.server, Hot::ROUTE, 1))?, 8.0);
            for _ in 0..2 {
                connections *= full_rate / 2.0 / rate(paused(connections, 1))?;
            }
            loads.push(rate(paused(connections, 1))? / full_rate);
            let _load = paused(connections, LOAD_SECONDS)?;
            halved.push(planted.run(bench, &format!("halved {turn}"), BRIEF_WATCH)?.size("value"));
        }
        println!("     the halved loads were {loads:.2?} of the full ones");
        for (what, sizes) in [("beside a thrashing neighbour", thrashed), ("at half the load", halved)] {
            let moved: Vec<f64> = sizes.iter().map(|size| size / spread(&quiet)[1]).collect();
            bench.verdicts.median(&format!("{}, size {what}", kind.name()), &moved, 0.9..=1.1);
        }
    }
    Ok(())
}
