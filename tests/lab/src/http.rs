//! Clients that send an exact number of requests.

use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// The headers, by their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

/// Sends these bytes, and reads until the server closes the connection.
pub fn exchange(address: SocketAddr, request: &str) -> Result<String> {
    let mut stream = TcpStream::connect(address)?;
    // Planting data under Valgrind takes tens of seconds.
    stream.set_read_timeout(Some(Duration::from_secs(120)))?;
    stream.write_all(request.as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    Ok(text)
}

/// Asks over TLS for each path in turn, `each` times. Any failed request is an error.
pub fn h2load(address: SocketAddr, flags: &str, paths: &[&str], each: usize) -> Result<()> {
    let (mut command, all) = (std::process::Command::new("timeout"), each * paths.len());
    command
        .args(["60", "h2load", "-H", ":authority: zone1.example", "-n", &all.to_string()])
        .args(flags.split_whitespace());
    let said = crate::output(command.args(paths.iter().map(|path| format!("https://{address}{path}"))))?;
    anyhow::ensure!(said.contains(&format!("status codes: {all} 2xx")), "{said}");
    Ok(())
}

pub fn get(address: SocketAddr, host: &str, path: &str) -> Result<Response> {
    let text = exchange(
        address,
        &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: lab/1.0\r\nConnection: close\r\n\r\n"),
    )?;
    let (head, body) = text.split_once("\r\n\r\n").context("the response has no header")?;
    let headers = head.lines().skip(1).filter_map(|line| line.split_once(": "));
    Ok(Response {
        status: head.split(' ').nth(1).context("the response has no status")?.parse()?,
        headers: headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect(),
        body: body.into(),
    })
}
