//! A ClickHouse cluster named `lab`, on loopback.

use crate::server::certify;
use crate::{Cpus, Running, exchange, free_address, unpacked};
use anyhow::{Context, Result, ensure};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub struct Shard {
    process: Option<Running>,
    pub address: SocketAddr,
    pub secure: SocketAddr,
    dir: TempDir,
}

impl Shard {
    /// The password of the user `pusher`. The user `default` has none.
    pub const PASSWORD: &str = "lab:pass word";

    pub fn program() -> Option<PathBuf> {
        unpacked("usr/sbin/clickhouse-server")
    }

    pub fn cluster(shards: usize) -> Result<Vec<Shard>> {
        let ports = (0..shards)
            .map(|_| free_address().map(|address| address.port().to_string()))
            .collect::<Result<Vec<_>>>()?;
        let members: String = ports
            .iter()
            .map(|port| {
                format!("<shard><replica><host>127.0.0.1</host><port>{port}</port></replica></shard>")
            })
            .collect();
        let start = |port: &String| {
            let dir = tempfile::Builder::new().prefix("cachelens-clickhouse-").tempdir()?;
            let mut shard = Shard {
                process: None,
                address: free_address()?,
                secure: certify(dir.path(), crate::Key::Ecdsa)?,
                dir,
            };
            let config = include_str!("../clickhouse.xml")
                .replace("@HTTP@", &shard.address.port().to_string())
                .replace("@HTTPS@", &shard.secure.port().to_string())
                .replace("@TCP@", port)
                .replace("@DIR@", &shard.dir.path().to_string_lossy())
                .replace("@SHARDS@", &members)
                .replace("@PASSWORD@", Shard::PASSWORD);
            std::fs::write(shard.dir.path().join("config.xml"), config)?;
            shard.start().map(|()| shard)
        };
        ports.iter().map(start).collect()
    }

    /// Starts the server, or starts it again after `kill`.
    pub fn start(&mut self) -> Result<()> {
        let (log, start) = (self.dir.path().join("log"), Instant::now());
        let mut command =
            Command::new(Shard::program().context("ClickHouse is not unpacked; run `cargo xtask test`")?);
        command
            .current_dir(&self.dir)
            .arg("--config-file=config.xml")
            .stdout(std::fs::File::create(&log)?)
            .stderr(std::fs::File::options().append(true).open(&log)?);
        let mut process = Running::start(&mut command, Cpus::Any, libc::SIGKILL)?;
        while self.ask("SELECT 1").is_err() {
            ensure!(
                process.is_alive() && start.elapsed() < Duration::from_secs(30),
                "ClickHouse did not start:\n{}",
                std::fs::read_to_string(&log)?
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        self.process = Some(process);
        Ok(())
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn certificate(&self) -> PathBuf {
        self.dir.path().join("cert.pem")
    }

    pub fn ask(&self, sql: &str) -> Result<String> {
        let answer = exchange(
            self.address,
            &format!("POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n{sql}", sql.len()),
        )?;
        let (head, body) = answer.split_once("\r\n\r\n").context("no answer")?;
        ensure!(head.contains(" 200 "), "{body}");
        Ok(body.trim().into())
    }
}
