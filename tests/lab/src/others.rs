//! Servers that others have built and packaged, each in front of the lab's origin.

use crate::server::{Key, Server, certify, folder, free_address};
use crate::{Cpus, target_dir, unpacked};
use anyhow::{Context, Result};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Other {
    Haproxy,
    /// It has no TLS.
    Varnish,
    Caddy,
    /// A public proxy on Pingora, which `cargo xtask builds` installs. It has no dear route.
    Aralez,
}

impl Other {
    pub fn program(self) -> Option<PathBuf> {
        match self {
            Other::Haproxy => unpacked("usr/sbin/haproxy"),
            Other::Varnish => unpacked("usr/sbin/varnishd"),
            Other::Caddy => unpacked("usr/bin/caddy"),
            Other::Aralez => Some(target_dir().join("builds/bin/aralez")).filter(|path| path.is_file()),
        }
    }

    fn arguments(self) -> &'static str {
        match self {
            Other::Haproxy => "-db -f haproxy.cfg",
            Other::Varnish => {
                "-F -j none -T none -a @LISTEN@ -n @DIR@/work -f @DIR@/varnish.vcl -s malloc,16m"
            }
            Other::Caddy => "run --config Caddyfile",
            Other::Aralez => "-c aralez.yaml",
        }
    }

    pub fn start(self, workers: usize, cpus: Cpus) -> Result<Server> {
        let (origin, dir, address) = (Server::origin()?, folder()?, free_address()?);
        let secure = certify(dir.path(), Key::Ecdsa)?;
        let values = [
            ("@DIR@", dir.path().display().to_string()),
            ("@LISTEN@", address.to_string()),
            ("@LISTEN_PORT@", address.port().to_string()),
            ("@SECURE@", secure.to_string()),
            ("@SECURE_PORT@", secure.port().to_string()),
            ("@SPARE@", free_address()?.to_string()),
            ("@ORIGIN@", origin.address.to_string()),
            ("@WORKERS@", workers.to_string()),
        ];
        let fill =
            |text: &str| values.iter().fold(text.to_owned(), |text, (name, value)| text.replace(name, value));
        for entry in crate::repository().join("tests/lab/others").read_dir()? {
            let entry = entry?;
            fs::write(dir.path().join(entry.file_name()), fill(&fs::read_to_string(entry.path())?))?;
        }
        let [certificate, key] = ["cert.pem", "key.pem"].map(|name| fs::read(dir.path().join(name)));
        let (certificate, key) = (certificate?, key?);
        fs::create_dir(dir.path().join("certificates"))?;
        fs::write(dir.path().join("both.pem"), [&certificate[..], &key].concat())?;
        fs::write(dir.path().join("certificates/lab.crt"), certificate)?;
        fs::write(dir.path().join("certificates/lab.key"), key)?;

        let mut command = Command::new(self.program().with_context(|| format!("{self:?} is not there"))?);
        command.current_dir(dir.path()).args(fill(self.arguments()).split(' '));
        command.envs(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, dir.path())));
        let server = Server::listen(&mut command, dir, address, cpus, libc::SIGTERM)?;
        let mut server = server.in_front_of(origin, (self != Other::Varnish).then_some(secure))?;
        server.wait_until(|server| {
            crate::get(server.address, "zone1.example", "/").is_ok_and(|answer| answer.status == 200)
        })?;
        Ok(server)
    }
}
