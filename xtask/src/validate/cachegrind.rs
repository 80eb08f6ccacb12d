//! The working sets of two programs from elsewhere, against the knee in a simulated cache's misses.

use super::{Bench, RUNS, cache, number};
use crate::packages;
use crate::shell::command;
use anyhow::{Context, Result};
use lab::{Cpus, Running};
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Stdio;

/// cachegrind wants a power of two of sets, so the sizes between come from more ways.
const SIZES_KIB: [u32; 12] = [64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 8192];
/// The knee is where this share of the misses that cache can remove is left.
const LEFT: f64 = 0.05;

struct Program {
    /// The input's name is added.
    line: &'static [&'static str],
    start: &'static str,
    end: &'static str,
    /// Input for about this many times 60 ms.
    input: fn(u32) -> String,
}

const PROGRAMS: [Program; 2] = [
    Program {
        line: &["sqlite3", ":memory:", "-init"],
        start: "sqlite3_prepare_v2",
        end: "sqlite3_finalize",
        input: look_ups,
    },
    Program { line: &["xz", "-0", "-c", "-T1"], start: "lzma_code", end: "read", input: words },
];

/// Reads rows at random from a table of about 1 MiB.
fn look_ups(length: u32) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut sql = "create table t(id integer primary key, text);\n\
        with recursive n(i) as (select 0 union all select i + 1 from n where i < 9999) \
        insert into t select i, hex(randomblob(48)) from n;\n"
        .to_owned();
    for _ in 0..length * 1500 {
        let ids = [(); 8].map(|()| random.u32(..10_000).to_string()).join(",");
        let _ = writeln!(sql, "select max(text) < '' from t where id in ({ids});");
    }
    sql
}

fn words(length: u32) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word = |_| (0..random.usize(2..9)).map(|_| random.lowercase()).chain([' ']).collect::<String>();
    let vocabulary: Vec<String> = (0..4096).map(&mut word).collect();
    (0..length * 150_000).map(|_| vocabulary[random.usize(..4096) >> random.usize(..6)].as_str()).collect()
}

fn misses(program: &Program, input: &Path, kib: u32) -> Result<f64> {
    let cache = format!("--LL={},{},64", kib << 10, if kib.is_power_of_two() { 16 } else { 12 });
    let flags = ["--tool=cachegrind", "--cache-sim=yes", "--cachegrind-out-file=/dev/null", &cache];
    let done =
        command("valgrind").args(flags).args(program.line).arg(input).stdout(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&done.stderr);
    let count = said.lines().find_map(|line| line.split_once("LL misses:")?.1.split_whitespace().next());
    Ok(count.with_context(|| format!("cachegrind gave no count:\n{said}"))?.replace(',', "").parse()?)
}

fn knee_bytes(program: &Program, input: &Path) -> Result<f64> {
    let counts = std::thread::scope(|scope| {
        let runs = SIZES_KIB.map(|kib| scope.spawn(move || misses(program, input, kib)));
        runs.into_iter().map(|run| run.join().expect("it does not panic")).collect::<Result<Vec<_>>>()
    })?;
    let floor = counts[counts.len() - 1];
    let left: Vec<f64> = counts.iter().map(|count| (count - floor) / (counts[0] - floor)).collect();
    println!("     misses left at {SIZES_KIB:?} KiB: {left:.3?}");
    let above = left.iter().position(|&share| share <= LEFT).context("the misses never fall")?;
    let part = (left[above - 1] - LEFT) / (left[above - 1] - left[above]);
    Ok(1024.0 * (f64::from(SIZES_KIB[above - 1]) + part * f64::from(SIZES_KIB[above] - SIZES_KIB[above - 1])))
}

pub fn compare(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[&["valgrind", "sqlite3", "xz-utils"]])?;
    let input = bench.file.with_file_name("input");
    for program in &PROGRAMS {
        fs::write(&input, (program.input)(1))?;
        let knee = knee_bytes(program, &input)?;
        fs::write(&input, (program.input)(200))?;
        let once = |_| {
            let mut run = command(program.line[0]);
            let target = Running::start(
                run.args(&program.line[1..]).arg(&input).stdout(Stdio::null()),
                Cpus::Last,
                libc::SIGKILL,
            )?;
            let found = cache::experiment(
                bench,
                target.pid(),
                "8s",
                &["--request-start", program.start, "--request-end", program.end],
            )?;
            println!(
                "     knee {knee:.0}, cold ratio {:.2}, sizes {}",
                number(&found, "/cold_ratio/value")?,
                found["sizes"]
            );
            Ok(number(&found, "/working_set_bytes/value")? / knee)
        };
        let ratios = (0..RUNS).map(once).collect::<Result<Vec<_>>>()?;
        bench.verdicts.median(
            &format!("{}'s working set over cachegrind's knee", program.line[0]),
            &ratios,
            1.0 / 1.5..=1.5,
        );
    }
    Ok(fs::remove_file(input)?)
}
