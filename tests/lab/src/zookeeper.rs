//! Debian's ZooKeeper, alone on loopback, for ClickHouse's replicated tables.

use crate::{Cpus, Running, exchange, free_address};
use anyhow::{Result, ensure};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub struct ZooKeeper {
    _process: Running,
    pub address: SocketAddr,
    _dir: TempDir,
}

impl ZooKeeper {
    pub fn start() -> Result<ZooKeeper> {
        let (dir, address, start) = (tempfile::tempdir()?, free_address()?, Instant::now());
        let config = format!(
            "tickTime=1000\ndataDir=data\nclientPortAddress={}\nclientPort={}\nadmin.enableServer=false\nforceSync=no\n",
            address.ip(),
            address.port()
        );
        std::fs::write(dir.path().join("zoo.cfg"), config)?;
        let mut java = Command::new("java");
        java.args([
            "-cp",
            "/usr/share/java/zookeeper.jar",
            "org.apache.zookeeper.server.ZooKeeperServerMain",
            "./zoo.cfg",
        ]);
        let mut process =
            Running::start(java.current_dir(&dir).stderr(Stdio::null()), Cpus::Any, libc::SIGKILL)?;
        while !exchange(address, "srvr").is_ok_and(|answer| answer.contains("standalone")) {
            ensure!(
                process.is_alive() && start.elapsed() < Duration::from_secs(30),
                "ZooKeeper did not start"
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(ZooKeeper { _process: process, address, _dir: dir })
    }
}
