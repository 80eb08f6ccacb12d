//! Measures the memory and the time that `report` takes on a large folder, made of copies of one recording.

use crate::checks::Bench;
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Recorder, Server};
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// The magic number and the version, and then each chunk's two lengths and checksum. See `docs/recording.md`.
const FILE_HEADER_BYTES: usize = 12;
const CHUNK_HEADER_BYTES: usize = 12;

fn zstd(flag: &str, bytes: &[u8], scratch: &Path) -> Result<Vec<u8>> {
    fs::write(scratch, bytes)?;
    let done = Command::new("zstd").args([flag, "--stdout"]).arg(scratch).output()?;
    ensure!(done.status.success(), "zstd failed");
    Ok(done.stdout)
}

/// Copies a recording with its id changed, since `report` counts each id once. The id is in the first chunk,
/// and in any later one that replaces the metadata.
fn with_new_id(file: &[u8], old_id: &str, number: usize, scratch: &Path) -> Result<Vec<u8>> {
    let (header, mut rest) = file.split_at(FILE_HEADER_BYTES);
    let (mut copy, new_id) = (header.to_vec(), format!("{number:0width$}", width = old_id.len()));
    for index in 0u32.. {
        let Some(length) = rest.first_chunk().map(|&bytes| u32::from_le_bytes(bytes)) else { break };
        let (chunk, later) = rest.split_at(CHUNK_HEADER_BYTES + length as usize);
        let mut raw = zstd("-d", &chunk[CHUNK_HEADER_BYTES..], scratch)?;
        if let Some(at) = raw.windows(old_id.len()).position(|text| text == old_id.as_bytes()) {
            raw[at..][..old_id.len()].copy_from_slice(new_id.as_bytes());
            let data = zstd("-z", &raw, scratch)?;
            let lengths = [data.len(), raw.len()].map(|length| (length as u32).to_le_bytes()).concat();
            let checksum = crc32fast::hash(&[&index.to_le_bytes()[..], &lengths, &data].concat());
            copy.extend([&lengths[..], &checksum.to_le_bytes(), &data].concat());
        } else {
            copy.extend(chunk);
        }
        rest = later;
    }
    Ok(copy)
}

pub fn measure(bench: &mut Bench) -> Result<()> {
    crate::packages::ensure(&[&["zstd", "time"]])?;
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let load = Load::start(&server, super::MIXED, 60)?;
    let flags = ["record", "--budget", "off", "-F", "999", "-d", "30s", "-p", &server.pid()];
    Recorder::start(&mut bench.product.capture(&flags, &bench.file))?.finish()?;
    drop(load);
    let (original, report) = (fs::read(&bench.file)?, bench.product.read(&bench.file)?);
    let (id, scratch) = (report["id"].as_str().context("no id")?, bench.dir.join("scratch"));
    let folder = tempfile::tempdir()?;
    for numbers in [0..30, 30..300] {
        let count = numbers.end;
        for number in numbers {
            let copy = with_new_id(&original, id, number, &scratch)?;
            fs::write(folder.path().join(format!("{number}.clens")), copy)?;
        }
        let mut timed = Command::new("time");
        timed.args(["--format", "%M", "--output"]).arg(&scratch).arg(&bench.product.0).arg("report");
        let start = Instant::now();
        ensure!(timed.arg(folder.path()).stdout(Stdio::null()).status()?.success(), "the report failed");
        println!("     {count} recordings took {:.1?}", start.elapsed());
        let peak_mb = fs::read_to_string(&scratch)?.trim().parse::<f64>()? * 1024.0 / 1e6;
        bench.verdicts.median(&format!("the most MB to report {count} recordings"), &[peak_mb], 0.0..=300.0);
    }
    Ok(())
}
