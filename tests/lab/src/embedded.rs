//! A current ClickHouse, from the library chdb, behind as much of the HTTP interface as cachelens uses.

use crate::{on_path, target_dir};
use anyhow::{Context, Result};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

const RUN: &str = "import sys, gzip, chdb.session as s; sys.stdout.buffer.write(s.Session(sys.argv[1]).query(gzip.decompress(sys.stdin.buffer.read()).decode(), 'JSONEachRow').bytes())";

pub fn has_embedded_clickhouse() -> bool {
    target_dir().join("chdb/chdb").is_dir() && on_path("python3").is_some()
}

fn answer(mut stream: TcpStream, data: &Path) -> Result<()> {
    let (mut reader, mut length) = (BufReader::new(&stream), 0);
    for line in reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        length = line.to_lowercase().strip_prefix("content-length: ").map_or(Ok(length), str::parse)?;
    }
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", target_dir().join("chdb")).args(["-c", RUN]).arg(data);
    let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    std::io::copy(&mut reader.take(length), &mut child.stdin.take().context("no input")?)?;
    let done = child.wait_with_output()?;
    let failure = String::from_utf8_lossy(&done.stderr);
    let (status, body) = if done.status.success() {
        (200, &done.stdout[..])
    } else {
        (400, failure[failure.find("Code:").unwrap_or(0)..].as_bytes())
    };
    write!(stream, "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len())?;
    Ok(stream.write_all(body)?)
}

/// Starts the server and returns its URL. It serves until this process ends, and keeps its tables in `data`.
pub fn embedded_clickhouse(data: &Path) -> Result<String> {
    let (listener, data) = (TcpListener::bind("127.0.0.1:0")?, data.to_owned());
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(answer(stream, &data))));
    Ok(url)
}
