//! The private and the shared sizes of two workers against planted ones, and the misses of many against a simulation.

use super::{MIB, Run, lru};
use crate::checks::Bench;
use anyhow::{Result, ensure};
use lab::{Data, Kind, Part};
use serde_json::Value;

const RUNS: usize = 4;
/// Each case has a private part and then a shared one. They differ in size and in how soon a line is reused.
const CASES: [(Kind, [Part; 2]); 3] = [
    (Kind::Fl2, [Part::new(Data::Private, 3.0, 600), Part::new(Data::Shared, 2.0, 600)]),
    (Kind::Fl1, [Part::new(Data::Private, 3.0, 400), Part::new(Data::Shared, 3.0, 400)]),
    (Kind::Fl1, [Part::new(Data::Private, 2.0, 500), Part::new(Data::Forked, 4.0, 500)]),
];
/// The simulated domains have these numbers of workers.
const WORKERS: [usize; 2] = [16, 32];
/// For each worker they have this much L3, which is a thread's share of cache on Gen 13, and next to no L2.
const MIB_EACH: f64 = 1.5;

fn sizes(run: &Run, end: &str) -> [f64; 2] {
    ["private", "shared"].map(|part| run.number(&format!("/{part}_bytes/{end}")))
}

fn composed_misses(bench: &Bench, name: &str, workers: usize) -> Result<Option<f64>> {
    let host =
        format!("name=simulated,cores={workers},threads={workers},l2=1KB,l3={}MB", workers as f64 * MIB_EACH);
    let said = lab::output(
        bench.product.as_user(&["report", "--json", "--what-if", &host]).arg(Run::file(bench, name)),
    )?;
    let report: Value = serde_json::from_str(&said)?;
    let mut rows = report["recordings"][0]["sensitivity"]["generations"].as_array().into_iter().flatten();
    let row = rows.find(|row| row["name"] == "simulated" && row["sharing"] == "measured");
    Ok(row.and_then(|row| row["misses_per_request"]["value"].as_f64()))
}

pub fn check(bench: &mut Bench) -> Result<()> {
    let (mut increases, mut held, mut misses) = (Vec::new(), Vec::new(), Vec::new());
    for (kind, parts) in CASES {
        let case = format!("{} {:?}", kind.name(), parts[1].data);
        // The control does the same work on one line of each part.
        let control = Run::of_mix(
            bench,
            &format!("{case} control"),
            kind,
            2,
            &parts.map(|part| Part { mib: 0.001, ..part }),
        )?;
        // A proxy that has very little data of its own gives too few touches to divide that.
        let own = Some(sizes(&control, "value")).filter(|sizes| sizes[0].is_finite());
        let own = own.unwrap_or([control.size("value"), 0.0]);
        ensure!(own[0].is_finite(), "the control of {case} measured no size: {}", control.found()["reason"]);
        let truths = [0, 1].map(|index| parts[index].bytes());
        // The proxy's own data is reused far sooner than the planted, so it only takes room.
        let simulated = WORKERS.map(|workers| {
            lru::misses_per_request(&parts, workers, workers as f64 * (MIB_EACH * MIB - own[0]) - own[1])
        });
        println!(
            "     {case}: the proxy's own private and shared data are {:.2?} MiB; simulated misses {simulated:.0?}",
            own.map(|bytes| bytes / MIB)
        );
        for turn in 0..RUNS {
            let name = format!("{case} {turn}");
            let run = Run::of_mix(bench, &name, kind, 2, &parts)?;
            let [value, low, high] = ["value", "low", "high"].map(|end| sizes(&run, end));
            let found = [0, 1].map(|index| (value[index] - own[index]) / truths[index]);
            held.extend(
                [0, 1].map(|index| (low[index]..=high[index]).contains(&(own[index] + truths[index]))),
            );
            let composed = |(workers, truth): (usize, f64)| {
                Ok(composed_misses(bench, &name, workers)?.map(|ours| ours / truth))
            };
            let composed = WORKERS.into_iter().zip(simulated).map(composed).collect::<Result<Vec<_>>>()?;
            println!(
                "     {name}: private and shared {found:.2?} of the truth, misses {:.2?}, in {:.0} s",
                Vec::from_iter(composed.iter().flatten()),
                run.seconds()
            );
            increases.extend(found.map(Some));
            misses.extend(composed);
        }
    }
    bench.verdicts.nine_in_ten("private and shared sizes over the planted ones", increases, 0.8..=1.2);
    bench.verdicts.mostly("the interval holds the planted size", held);
    bench.verdicts.nine_in_ten("composed misses over an LRU simulation's", misses, 0.85..=1.15);
    Ok(())
}
