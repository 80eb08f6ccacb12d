//! The gate for Gen 13, on a build whose hot data has grown and on a build against itself.

use super::{BRIEF_WATCH, Planted, Run};
use crate::checks::Bench;
use anyhow::Result;
use lab::{Hot, Kind, Shape};
use std::path::PathBuf;

/// The builds are recorded in turns: the small one twice and then the grown one, this many times.
const TURNS: usize = 6;
/// Each trial draws this many runs for a side, so the trials have runs in common.
const RUNS_A_SIDE: usize = 5;
const TRIALS: usize = 10;

pub fn check(bench: &mut Bench) -> Result<()> {
    let mut turns: Vec<[PathBuf; 3]> = Vec::new();
    for turn in 0..TURNS {
        let record = |(mib, side): (f64, &str)| {
            let (planted, label) =
                (Planted::start(Kind::Fl1, Hot::new(Shape::Chase, mib))?, format!("{side} {turn}"));
            planted.run_saturated(bench, &label, BRIEF_WATCH)?;
            anyhow::Ok(Run::file(bench, &format!("{} {label}", planted.name)))
        };
        let [before, same, grown] = [(1.0, "before"), (1.0, "same"), (3.0, "grown")].map(record);
        turns.push([before?, same?, grown?]);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for (what, side, status) in
        [("a build against itself passes", 1, 0), ("a build that grew from 1 to 3 MiB fails", 2, 1)]
    {
        let mut trial = || {
            let [baseline, candidate] = [0, side]
                .map(|side| random.choose_multiple(turns.iter().map(|turn| &turn[side]), RUNS_A_SIDE));
            let mut compare = bench.product.as_user(&["compare", "--policy", "fits-gen13", "--baseline"]);
            anyhow::Ok(compare.args(baseline).arg("--candidate").args(candidate).output()?.status.code())
        };
        let statuses = (0..TRIALS).map(|_| trial()).collect::<Result<Vec<_>>>()?;
        println!("     exit statuses: {:?}", Vec::from_iter(statuses.iter().flatten()));
        bench.verdicts.mostly(what, statuses.iter().map(|&found| found == Some(status)));
    }
    Ok(())
}
