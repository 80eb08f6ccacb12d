//! Three programs from elsewhere, and input that keeps each busy with some MiB of data.

use anyhow::Result;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

pub struct Program {
    /// The command line, to which the input file's name is appended.
    pub line: &'static [&'static str],
    /// The functions between which it does one piece of work, which stands for a request.
    pub markers: [&'static str; 2],
    /// A number of requests that fills the largest simulated cache several times.
    pub warming_requests: u32,
    /// A number of requests that lasts for over a minute.
    pub lasting_requests: u32,
    write: fn(&mut dyn Write, &mut fastrand::Rng, u32) -> io::Result<()>,
}

pub const PROGRAMS: [Program; 3] = [
    Program {
        line: &["sqlite3", ":memory:", "-init"],
        markers: ["sqlite3_prepare_v2", "sqlite3_finalize"],
        warming_requests: 3_000,
        lasting_requests: 2_000_000,
        write: row_look_ups,
    },
    Program {
        line: &["xz", "-1", "-c", "-T1"],
        markers: ["lzma_code", "read"],
        warming_requests: 300,
        lasting_requests: 200_000,
        write: words,
    },
    Program {
        line: &["jq", "-n", "input as $table | inputs | map($table[.]) | add"],
        markers: ["jv_parser_next", "jv_dumpf"],
        warming_requests: 1_000,
        lasting_requests: 1_500_000,
        write: key_look_ups,
    },
];

impl Program {
    pub fn write_input(&self, path: &Path, requests: u32) -> Result<()> {
        let mut file = BufWriter::new(File::create(path)?);
        (self.write)(&mut file, &mut fastrand::Rng::with_seed(1), requests)?;
        Ok(file.flush()?)
    }
}

/// Each statement reads 32 rows at random from a table of about 20 MiB.
fn row_look_ups(out: &mut dyn Write, random: &mut fastrand::Rng, requests: u32) -> io::Result<()> {
    const ROWS: u32 = 200_000;
    writeln!(out, "create table t(id integer primary key, text);")?;
    writeln!(out, "insert into t select value, printf('%096d', value) from generate_series(1, {ROWS});")?;
    (0..requests).try_for_each(|_| {
        let ids = [(); 32].map(|()| random.u32(1..=ROWS).to_string()).join(",");
        writeln!(out, "select max(text) < '' from t where id in ({ids});")
    })
}

/// xz reads 8 KiB at a time.
fn words(out: &mut dyn Write, random: &mut fastrand::Rng, requests: u32) -> io::Result<()> {
    let mut word = |_| (0..random.usize(2..9)).map(|_| random.lowercase()).chain([' ']).collect::<String>();
    let vocabulary: Vec<String> = (0..65_536).map(&mut word).collect();
    let mut block = Vec::new();
    (0..requests).try_for_each(|_| {
        while block.len() < 8192 {
            block.extend(vocabulary[random.usize(..vocabulary.len()) >> random.usize(..10)].as_bytes());
        }
        out.write_all(block.drain(..8192).as_slice())
    })
}

/// Writes jq's input: one large object, and then arrays of 64 of its keys to look up.
fn key_look_ups(out: &mut dyn Write, random: &mut fastrand::Rng, requests: u32) -> io::Result<()> {
    const KEYS: u32 = 100_000;
    writeln!(out, "{{{}}}", (0..KEYS).map(|key| format!("\"{key}\":1")).collect::<Vec<_>>().join(","))?;
    (0..requests).try_for_each(|_| {
        writeln!(out, "[{}]", [(); 64].map(|()| format!("\"{}\"", random.u32(..KEYS))).join(","))
    })
}
