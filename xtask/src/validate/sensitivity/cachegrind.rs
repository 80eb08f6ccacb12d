//! Counts the misses of a simulated LRU cache, with Valgrind's cachegrind.

use anyhow::{Context, Result, ensure};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use tempfile::TempDir;

#[derive(Clone, Copy)]
pub struct Cache {
    pub kib: u32,
    /// The associativity, chosen so that the number of sets is a power of two, as cachegrind requires.
    ways: u32,
}

/// The simulated caches: a thread's share of cache on Gen 13, twice that, and its share on Gen 12.
pub const CACHES: [Cache; 3] =
    [Cache { kib: 1536, ways: 12 }, Cache { kib: 3072, ways: 12 }, Cache { kib: 6656, ways: 13 }];

/// One run of a program and its children.
pub struct Simulation {
    cache: Cache,
    dir: TempDir,
}

/// What a run did, from its start to its end.
pub struct Counts {
    pub misses: f64,
    pub requests: f64,
}

impl Simulation {
    /// The words that go before the program's own.
    pub fn wrapper(&self) -> Vec<String> {
        let cache = format!("--LL={},{},64", self.cache.kib << 10, self.cache.ways);
        let file = format!("--cachegrind-out-file={}/%p", self.dir.path().display());
        ["valgrind", "-q", "--tool=cachegrind", "--cache-sim=yes", &cache, &file].map(String::from).into()
    }

    /// The last-level misses of instruction fetches, reads and writes together. The program must have exited.
    pub fn misses(&self) -> Result<f64> {
        let mut misses = 0.0;
        for entry in fs::read_dir(&self.dir)? {
            let text = fs::read_to_string(entry?.path())?;
            let words = |key| text.lines().find_map(|line| line.strip_prefix(key)).map(str::split_whitespace);
            let (events, counts) =
                words("events:").zip(words("summary:")).context("cachegrind gave no summary")?;
            for (_, count) in events.zip(counts).filter(|(event, _)| event.contains('L')) {
                misses += count.parse::<f64>()?;
            }
        }
        ensure!(misses > 0.0, "cachegrind wrote no counts");
        Ok(misses)
    }
}

/// Returns the misses of a request in one cache. `run` is given a length of 1 and then of 3, so that the misses of
/// starting up cancel in the difference.
pub fn misses_in(cache: Cache, run: impl Fn(&Simulation, u32) -> Result<Counts>) -> Result<f64> {
    let counts = |length| {
        // NGINX's worker drops root before it writes there.
        let dir = tempfile::Builder::new().tempdir()?;
        fs::set_permissions(&dir, PermissionsExt::from_mode(0o777))?;
        run(&Simulation { cache, dir }, length)
    };
    let (short, long) = (counts(1)?, counts(3)?);
    Ok((long.misses - short.misses) / (long.requests - short.requests))
}

/// Returns the misses of a request in each of `CACHES`.
pub fn misses_per_request(run: impl Fn(&Simulation, u32) -> Result<Counts> + Sync) -> Result<Vec<f64>> {
    std::thread::scope(|scope| {
        let run = &run;
        let runs = CACHES.map(|cache| scope.spawn(move || misses_in(cache, run)));
        runs.into_iter().map(|run| run.join().expect("it does not panic")).collect()
    })
}
