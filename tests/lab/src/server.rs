//! The origin and the proxies in front of it.

use crate::{Cpus, Running, data, on_path, target_dir};
use anyhow::{Context, Result, bail};
use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// NGINX and LuaJIT.
    Fl1,
    /// The same, with LuaJIT's compiler off.
    Fl1Interpreted,
    /// Any build of NGINX, with no Lua.
    BareNginx,
    /// Pingora.
    Fl2,
    /// A Pingora service with no hooks but the one that it must have.
    Plain,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Kind::Fl1 => "fl1",
            Kind::Fl1Interpreted => "fl1-interpreted",
            Kind::BareNginx => "bare-nginx",
            Kind::Fl2 => "fl2",
            Kind::Plain => "plain",
        }
    }

    pub fn program(self) -> Option<PathBuf> {
        match self {
            Kind::Fl1 | Kind::Fl1Interpreted | Kind::BareNginx => on_path("nginx"),
            _ => Some(target_dir().join("lab").join(self.name())).filter(|path| path.is_file()),
        }
    }
}

/// The kind of a certificate's key.
#[derive(Clone, Copy, Debug)]
pub enum Key {
    Ecdsa,
    Rsa,
}

/// How to start a proxy.
#[derive(Clone)]
pub struct Setup {
    pub kind: Kind,
    /// Another copy or build of its program.
    pub program: Option<PathBuf>,
    pub workers: usize,
    pub cpus: Cpus,
    /// Rounds of arithmetic that FL1 adds to each request that it proxies.
    pub regression: u32,
    /// Also listen for TLS and HTTP/2, with this kind of key.
    pub tls: Option<Key>,
    /// A command that runs the program, such as `env` or `unshare` with their arguments.
    pub wrapper: Vec<String>,
    /// Whether this is one of the NGINX builds of `build-nginx.sh`, which have their few modules linked in.
    pub has_static_modules: bool,
    /// Also have NGINX's stream module listen here, and pass the bytes on to the origin.
    pub stream: Option<SocketAddr>,
}

impl Setup {
    pub fn new(kind: Kind, workers: usize, cpus: Cpus) -> Setup {
        Setup {
            kind,
            program: None,
            workers,
            cpus,
            regression: 0,
            tls: None,
            wrapper: Vec::new(),
            has_static_modules: false,
            stream: None,
        }
    }

    /// Starts the proxy, with an origin of its own.
    pub fn start(&self) -> Result<Server> {
        let program = self.program.clone().or(self.kind.program());
        let program = program.context("install nginx, and run `cargo build --profile lab -p fl2`")?;
        let origin = Server::origin()?;
        let (dir, address) = (folder()?, free_address()?);
        data::write(dir.path())?;
        let secure = self.tls.map(|key| certify(dir.path(), key)).transpose()?;
        let listen_tls = secure.map(|address| {
            format!("listen {address} ssl http2; ssl_certificate cert.pem; ssl_certificate_key key.pem;")
        });
        if let Some(stream) = self.stream {
            let conf = format!("stream {{ server {{ listen {stream}; proxy_pass {}; }} }}", origin.address);
            fs::write(dir.path().join("stream.conf"), conf)?;
        }
        let fill = |http: &str| {
            http.replace("@ORIGIN@", &origin.address.to_string())
                .replace("@TLS@", listen_tls.as_deref().unwrap_or_default())
        };
        let server = match self.kind {
            Kind::Fl1 | Kind::Fl1Interpreted => {
                fs::write(dir.path().join("proxy.lua"), include_str!("../fl1/proxy.lua"))?;
                fs::write(dir.path().join("planted.lua"), include_str!("../fl1/planted.lua"))?;
                fs::write(dir.path().join("hot.lua"), include_str!("../fl1/hot.lua"))?;
                fs::write(dir.path().join("mix.lua"), include_str!("../fl1/mix.lua"))?;
                let http = fill(include_str!("../fl1/http.conf"))
                    .replace("@REGRESSION@", &self.regression.to_string());
                self.nginx(
                    &program,
                    &http.replace("@JIT@", if self.kind == Kind::Fl1 { "on" } else { "off" }),
                    dir,
                    address,
                )?
            }
            Kind::BareNginx => {
                for (name, text) in [("faults", "37\n"), ("vaults", "00\n"), ("ping", "pong\n")] {
                    fs::write(dir.path().join(name), text)?;
                }
                self.nginx(&program, &fill(include_str!("../bare.conf")), dir, address)?
            }
            Kind::Fl2 | Kind::Plain => {
                let mut command = self.command(&program);
                command.args([address.to_string(), origin.address.to_string(), self.workers.to_string()]);
                command
                    .args((self.kind == Kind::Fl2).then_some(dir.path()))
                    .args(secure.map(|address| address.to_string()));
                Server::listen(&mut command, dir, address, self.cpus, libc::SIGKILL)?
            }
        };
        server.in_front_of(origin, secure)
    }

    fn command(&self, program: &Path) -> Command {
        let Some((first, rest)) = self.wrapper.split_first() else { return Command::new(program) };
        let mut command = Command::new(first);
        command.args(rest).arg(program);
        command
    }

    fn nginx(&self, program: &Path, http: &str, dir: TempDir, address: SocketAddr) -> Result<Server> {
        let is_wanted = |line: &&str| {
            !(self.kind == Kind::BareNginx && (line.contains("ndk") || line.contains("lua"))
                || self.has_static_modules && (line.contains("load_module") || line.contains("gi_temp_path"))
                || self.stream.is_none() && line.contains("stream"))
        };
        let frame = include_str!("../nginx.conf").lines().filter(is_wanted);
        for (name, text) in [("nginx.conf", &*frame.collect::<Vec<_>>().join("\n")), ("http.conf", http)] {
            let text = text
                .replace("@DIR@", &dir.path().to_string_lossy())
                .replace("@LISTEN@", &address.to_string());
            fs::write(dir.path().join(name), text.replace("@WORKERS@", &self.workers.to_string()))?;
        }
        let mut command = self.command(program);
        command.arg("-p").arg(dir.path()).args(["-e", "stderr", "-c", "nginx.conf"]);
        let mut server = Server::listen(&mut command, dir, address, self.cpus, libc::SIGTERM)?;
        server.wait_until(|server| server.process.family().len() > self.workers)?;
        Ok(server)
    }
}

/// Fields drop in order: the process, then its origin, then its files.
pub struct Server {
    pub process: Running,
    pub address: SocketAddr,
    /// The address that serves TLS, if the setup asked for one.
    pub secure: Option<SocketAddr>,
    _origin: Option<Box<Server>>,
    dir: TempDir,
}

impl Server {
    pub fn start(kind: Kind, workers: usize, cpus: Cpus) -> Result<Server> {
        Setup::new(kind, workers, cpus).start()
    }

    pub(crate) fn in_front_of(mut self, origin: Server, secure: Option<SocketAddr>) -> Result<Server> {
        (self._origin, self.secure) = (Some(Box::new(origin)), secure);
        self.wait_until(|server| server.secure.is_none_or(|address| TcpStream::connect(address).is_ok()))?;
        Ok(self)
    }

    pub(crate) fn origin() -> Result<Server> {
        let dir = folder()?;
        fs::write(dir.path().join("asset"), "0123456789abcde\n".repeat(640))?;
        let program = on_path("nginx").context("nginx is not installed")?;
        Setup::new(Kind::Fl1, 1, Cpus::First).nginx(
            &program,
            include_str!("../origin.conf"),
            dir,
            free_address()?,
        )
    }

    pub(crate) fn listen(
        command: &mut Command,
        dir: TempDir,
        address: SocketAddr,
        cpus: Cpus,
        stop: i32,
    ) -> Result<Server> {
        let log = fs::File::options().create(true).append(true).open(dir.path().join("log"))?;
        let process = Running::start(command.stdout(log.try_clone()?).stderr(log), cpus, stop)?;
        let mut server = Server { process, address, secure: None, _origin: None, dir };
        server.wait_until(|server| TcpStream::connect(server.address).is_ok())?;
        Ok(server)
    }

    pub(crate) fn wait_until(&mut self, ready: impl Fn(&Server) -> bool) -> Result<()> {
        let start = Instant::now();
        while !ready(self) {
            // Under Valgrind a proxy can take a minute to start.
            if !self.process.is_alive() || start.elapsed() > Duration::from_secs(120) {
                bail!("a lab server did not start:\n{}", self.log());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// Edits the `http` block of NGINX's settings, and returns once only new workers are left.
    pub fn reload(&mut self, edit: impl FnOnce(String) -> String) -> Result<()> {
        let (path, before) = (self.dir().join("http.conf"), self.process.family());
        fs::write(&path, edit(fs::read_to_string(&path)?))?;
        self.process.signal(libc::SIGHUP);
        self.wait_until(|server| {
            let family = server.process.family();
            family.len() == before.len() && family.iter().filter(|pid| before.contains(pid)).count() == 1
        })
    }

    pub fn pid(&self) -> String {
        self.process.pid().to_string()
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir().join("log")).unwrap_or_default()
    }
}

/// Makes a temporary folder that anyone can read, because NGINX's workers drop root.
pub(crate) fn folder() -> Result<TempDir> {
    Ok(tempfile::Builder::new()
        .prefix("cachelens-lab-")
        .permissions(PermissionsExt::from_mode(0o755))
        .tempdir()?)
}

/// Makes a certificate, and returns an address to serve it on.
pub(crate) fn certify(dir: &Path, key: Key) -> Result<SocketAddr> {
    let key = match key {
        Key::Ecdsa => "ec -pkeyopt ec_paramgen_curve:P-256",
        Key::Rsa => "rsa:2048",
    };
    let flags =
        format!("req -x509 -newkey {key} -nodes -days 1 -subj /CN=localhost -keyout key.pem -out cert.pem");
    crate::output(Command::new("openssl").current_dir(dir).args(flags.split(' ')).args([
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]))?;
    free_address()
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}
