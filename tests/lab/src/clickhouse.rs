//! A ClickHouse cluster named `lab`, on loopback. The cluster `mirrored` is the same without `internal_replication`.

use crate::server::certify;
use crate::{Cpus, Running, ZooKeeper, exchange, free_address, unpacked};
use anyhow::{Context, Result, ensure};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// A server, which is a shard or one replica of it.
pub struct Shard {
    process: Option<Running>,
    pub address: SocketAddr,
    pub secure: SocketAddr,
    dir: TempDir,
}

impl Shard {
    /// The password of the user `pusher`. The users `default`, `reader` and `limited` have none.
    pub const PASSWORD: &str = "lab:pass word";

    pub fn program() -> Option<PathBuf> {
        unpacked("usr/sbin/clickhouse-server")
    }

    pub fn cluster(shards: usize) -> Result<Vec<Shard>> {
        Shard::replicated(shards, 1, None)
    }

    /// Returns the first shard's replicas, and then the next one's.
    pub fn replicated(shards: usize, replicas: usize, zookeeper: Option<&ZooKeeper>) -> Result<Vec<Shard>> {
        let ports = (0..shards * replicas)
            .map(|_| free_address().map(|address| address.port().to_string()))
            .collect::<Result<Vec<_>>>()?;
        let members = |is_internal: bool| {
            let replica = |port| format!("<replica><host>127.0.0.1</host><port>{port}</port></replica>");
            let shard = |ports: &[String]| {
                let replicas: String = ports.iter().map(String::clone).map(replica).collect();
                format!("<shard><internal_replication>{is_internal}</internal_replication>{replicas}</shard>")
            };
            ports.chunks(replicas).map(shard).collect::<String>()
        };
        let zookeeper = zookeeper.map_or(String::new(), |ZooKeeper { address, .. }| {
            format!(
                "<zookeeper><node><host>{}</host><port>{}</port></node></zookeeper>",
                address.ip(),
                address.port()
            )
        });
        let start = |(index, port): (usize, &String)| {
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
                .replace("@INTERSERVER@", &free_address()?.port().to_string())
                .replace("@SHARDS@", &members(true))
                .replace("@MIRRORED@", &members(false))
                .replace("@SHARD@", &(index / replicas).to_string())
                .replace("@ZOOKEEPER@", &zookeeper)
                .replace("@PASSWORD@", Shard::PASSWORD);
            std::fs::write(shard.dir.path().join("config.xml"), config)?;
            shard.start().map(|()| shard)
        };
        ports.iter().enumerate().map(start).collect()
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
