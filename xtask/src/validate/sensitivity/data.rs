//! The ranking of three planted kinds of data, and what halving the first is foretold to give against cachegrind.

use super::Run;
use super::cachegrind::{self, CACHES};
use super::misses::simulate_proxy;
use crate::checks::Bench;
use crate::packages;
use crate::validate::RUNS;
use anyhow::Result;
use lab::{Cpus, Data, Kind, Part, Setup};
use serde_json::Value;

/// The shares of the three kinds, both of the bytes and of the look-ups.
const SHARES: [f64; 3] = [0.6, 0.3, 0.1];
const ALL_MIB: f64 = 5.0;
const ALL_LOOK_UPS: f64 = 1000.0;

/// A planted kind, with words from the name and from the function that the report should give it.
struct Named {
    data: Data,
    name: &'static str,
    function: &'static str,
}

const CASES: [(Kind, [Named; 3]); 2] = [
    (
        Kind::Fl1,
        [
            Named { data: Data::Tables, name: "Lua tables", function: "read_tables" },
            Named { data: Data::Strings, name: "Lua strings", function: "read_string" },
            Named { data: Data::Shared, name: "shared zone planted", function: "read_array" },
        ],
    ),
    (
        Kind::Fl2,
        [
            Named { data: Data::Blocks, name: "heap blocks of up to 4 KiB", function: "read_blocks" },
            Named { data: Data::Shared, name: "heap blocks of up to 2 MiB", function: "read_array" },
            Named { data: Data::Static, name: "TABLE", function: "read_static" },
        ],
    ),
];

pub fn check(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[&["valgrind"]])?;
    let (mut in_order, mut named, mut errors, mut foretold) = (vec![], vec![], vec![], vec![]);
    for (kind, kinds) in CASES {
        let parts = [0, 1, 2].map(|rank| {
            Part::new(kinds[rank].data, SHARES[rank] * ALL_MIB, (SHARES[rank] * ALL_LOOK_UPS) as u32)
        });
        let halved = Setup::with_mix(
            kind,
            1,
            Cpus::Any,
            &[Part { mib: parts[0].mib / 2.0, ..parts[0] }, parts[1], parts[2]],
        );
        // One worker has Gen 13's share of cache to itself, which is the first of the simulated caches.
        let simulated = cachegrind::misses_in(CACHES[0], |cache, length| {
            simulate_proxy(&halved, None, Part::ROUTE[0].0, cache, length)
        })?;
        for turn in 0..RUNS {
            let run = Run::of_mix(bench, &format!("{} kinds {turn}", kind.name()), kind, 1, &parts)?;
            let ranked = [0, 1, 2].map(|rank| &run.found()["data"][rank]);
            let has = |text: &Value, words| text.as_str().is_some_and(|text| text.contains(words));
            in_order
                .push(ranked.iter().zip(&kinds).all(|(found, planted)| has(&found["name"], planted.name)));
            named.push(
                ranked
                    .iter()
                    .zip(&kinds)
                    .all(|(found, planted)| has(&found["functions"][0], planted.function)),
            );
            let shares = [0, 1, 2].map(|rank| run.number(&format!("/data/{rank}/miss_share/value")));
            errors
                .push((0..3).map(|rank| 100.0 * (shares[rank] - SHARES[rank]).abs()).max_by(f64::total_cmp));
            let misses = run.number("/data/0/if_halved/misses_per_request/value");
            foretold.push(Some(simulated / misses));
            println!(
                "     {}: shares {shares:.2?}; halved, {misses:.0} misses foretold and {simulated:.0} simulated",
                kind.name()
            );
        }
    }
    bench.verdicts.mostly("the kinds are in order", in_order);
    bench.verdicts.mostly("each kind's function is named", named);
    bench.verdicts.nine_in_ten("the worst share's error in points", errors, 0.0..=10.0);
    bench.verdicts.nine_in_ten("cachegrind's misses after halving, over those foretold", foretold, 0.8..=1.2);
    Ok(())
}
