//! A scratch folder in which to run cachelens, and ways to read what it says.

use anyhow::{Context, Result, ensure};
use lab::Recorder;
use serde_json::Value;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const CACHELENS: &str = env!("CARGO_BIN_EXE_cachelens");

pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> std::io::Result<Desk> {
        tempfile::tempdir().map(Desk)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        std::fs::read_to_string(self.path(name)).context(name.to_owned())
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        std::fs::create_dir_all(self.path(name).parent().context("no folder")?)?;
        Ok(std::fs::write(self.path(name), content)?)
    }

    /// A cachelens command that runs in this folder. `line` is split at its spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(CACHELENS);
        command.current_dir(self.0.path()).args(line.split_whitespace());
        command.env("DEBUGINFOD_CACHE_PATH", self.path("downloaded"));
        if lab::is_emulated() {
            // Starting takes seconds of a guest's only CPU, and several times as long if the load gets an
            // equal share.
            // SAFETY: the closure makes one system call, which is safe after a fork.
            unsafe {
                command.pre_exec(|| {
                    libc::nice(-10);
                    Ok(())
                })
            };
        }
        command
    }

    pub fn run(&self, line: &str) -> Result<String> {
        lab::output(&mut self.command(line))
    }

    pub fn start(&self, line: &str) -> Result<Recorder> {
        Recorder::start(&mut self.command(line))
    }

    pub fn json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(line)?)?)
    }

    /// The report's entry for one recording.
    pub fn report(&self, file: &str) -> Result<Value> {
        Ok(self.json(&format!("report --json {file}"))?["recordings"][0].take())
    }

    /// The report on every request that `traffic` sends.
    pub fn watch(&self, pid: &str, flags: &str, traffic: impl FnOnce() -> Result<()>) -> Result<Value> {
        let recorder = self
            .start(&format!("record --budget off --count page-faults --force -o a.clens -p {pid} {flags}"))?;
        traffic()?;
        // A proxy ends a request a little after its client has the response.
        std::thread::sleep(Duration::from_millis(200));
        recorder.stop()?;
        self.report("a.clens")
    }

    /// The command, run by `sh` after `before`, in place of that shell.
    pub fn after(&self, wrapper: &str, before: &str, line: &str) -> Command {
        let mut command = Command::new("env");
        command.current_dir(self.0.path()).args(wrapper.split_whitespace());
        command.args(["sh", "-ec", &format!("{before}\nexec {CACHELENS} {line}")]);
        command
    }

    pub fn folded(&self, arguments: &str) -> Result<Folded> {
        self.run(&format!("flamegraph {arguments} -o out.folded"))?;
        Folded::parse(&self.read("out.folded")?)
    }

    pub fn fails(&self, line: &str, status: i32, words: &[&str]) -> Result<()> {
        fails(&mut self.command(line), status, words)
    }
}

/// Checks that the command ends with this status, and with one error that has all these words.
pub fn fails(command: &mut Command, status: i32, words: &[&str]) -> Result<()> {
    let done = command.output()?;
    let said = String::from_utf8_lossy(&done.stderr);
    let errors: Vec<_> = said.lines().filter(|line| line.starts_with("error:")).collect();
    let clear = errors.len() == 1 && words.iter().all(|word| errors[0].contains(word));
    ensure!(done.status.code() == Some(status) && clear, "{command:?} ended with {}:\n{said}", done.status);
    Ok(())
}

/// The element of a JSON array whose `key` is `name`.
pub fn find<'v>(list: &'v Value, key: &str, name: &str) -> Result<&'v Value> {
    list.as_array()
        .into_iter()
        .flatten()
        .find(|item| item[key] == name)
        .with_context(|| format!("no {name} in {list}"))
}

pub fn route<'v>(report: &'v Value, name: &str) -> Result<&'v Value> {
    find(&report["routes"], "route", name)
}

/// Each route with its requests, in order of name.
pub fn counts(report: &Value) -> Vec<(&str, u64)> {
    let routes = report["routes"].as_array().into_iter().flatten();
    let mut all: Vec<_> =
        routes.filter_map(|route| route["route"].as_str().zip(route["requests"].as_u64())).collect();
    all.sort();
    all
}

/// The allocator adds a fault now and then, so the mean may be a little over.
pub fn assert_faults(report: &Value, name: &str, planted: f64) -> Result<()> {
    let faults = &route(report, name)?["counters"]["page-faults"];
    ensure!(
        faults["p50"] == planted && (planted..planted + 0.5).contains(&number(&faults["mean"])),
        "{name}: {faults}"
    );
    Ok(())
}

/// The value as a number, or NaN where it is absent, so that every comparison fails.
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

pub fn until(what: &str, done: impl Fn() -> bool) -> Result<()> {
    within(Duration::from_secs(30), what, done)
}

pub fn within(limit: Duration, what: &str, done: impl Fn() -> bool) -> Result<()> {
    let start = Instant::now();
    while !done() {
        ensure!(start.elapsed() < limit * lab::slowness(), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn example(name: &str) -> String {
    format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[derive(Debug)]
pub struct Folded(pub Vec<(Vec<String>, f64)>);

impl Folded {
    pub fn parse(text: &str) -> Result<Folded> {
        let line = |line: &str| {
            let (stack, weight) = line.rsplit_once(' ').context("a line has no weight")?;
            Ok((stack.split(';').map(Into::into).collect(), weight.parse()?))
        };
        text.lines().map(line).collect::<Result<_>>().map(Folded)
    }

    pub fn weight_where(&self, wanted: impl Fn(&[String]) -> bool) -> f64 {
        self.0.iter().filter(|(stack, _)| wanted(stack)).map(|(_, weight)| weight).sum()
    }

    /// The weight of the stacks with a frame that has this in its name.
    pub fn weight(&self, part: &str) -> f64 {
        self.weight_where(|stack| stack.iter().any(|frame| frame.contains(part)))
    }

    /// The share of the weight whose stack has frames with these in their names, in this order.
    pub fn share_under(&self, parts: &[&str]) -> f64 {
        let holds = |stack: &[String]| {
            let mut frames = stack.iter();
            parts.iter().all(|part| frames.any(|frame| frame.contains(part)))
        };
        self.weight_where(holds) / self.weight("")
    }

    /// The planted function's share of the two, which is 0.75.
    pub fn split(&self) -> f64 {
        self.weight("three_parts") / (self.weight("three_parts") + self.weight("one_part"))
    }

    pub fn share(&self, part: &str) -> f64 {
        self.weight(part) / self.weight("")
    }
}
