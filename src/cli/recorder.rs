//! What `record` and `sensitivity` share: their flags, and the loop that writes a window each second.

use super::output::{say, warn};
use super::target::TargetArgs;
use crate::capture::{Experimenter, Options, Rate, Session, Wanted};
use crate::model::units::nanoseconds;
use crate::model::{Batch, Host, IDLE_PROXY, Meta};
use crate::profiles::Profiles;
use crate::store::Writer;
use anyhow::{Result, bail};
use clap::value_parser;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

const WINDOW_NS: u64 = 1_000_000_000;
/// A proxy that finishes no request and uses less of a CPU than this is idle.
const IDLE_CPU_SHARE: f64 = 0.01;

#[derive(clap::Args)]
pub struct RecordingArgs {
    /// The recording to write, by convention FILE.clens
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// Samples a second, on each CPU [default: 99]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = value_parser!(u64).range(1..1 << 31))]
    frequency: Option<u64>,
    /// Events between samples
    #[arg(short = 'c', long, conflicts_with = "frequency", value_parser = value_parser!(u64).range(1..1 << 62))]
    period: Option<u64>,
    /// Sample stacks on this event as well as on CPU time, in place of the CPU's default events. `off-cpu` samples waits
    #[arg(short, long)]
    event: Vec<String>,
    /// Charge this counter to requests, beside the CPU's default counters
    #[arg(long, value_name = "EVENT")]
    count: Vec<String>,
    /// A label to keep with the recording
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// This host's generation, where its CPU does not tell
    #[arg(long, value_name = "NAME")]
    generation: Option<String>,
    /// A folder with .build-id/ in it, for debug files that are not in /usr/lib/debug
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    #[command(flatten)]
    pub target: TargetArgs,
}

pub fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE, like build=v2")
}

/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let found = seconds.or_else(|| humantime::parse_duration(text).ok());
    found.filter(|time| !time.is_zero()).ok_or("write a time above zero, like 30s, 500ms or 2m")
}

/// `a,b` is two events, and the commas inside `pmu/…/` are not.
fn split_events(lists: &[String]) -> Vec<String> {
    let split = |list: &String| {
        let mut inside = false;
        let parts = list.split(|c| {
            inside ^= c == '/';
            c == ',' && !inside
        });
        parts.map(|name| name.trim().to_owned()).collect::<Vec<_>>()
    };
    lists.iter().flat_map(split).collect()
}

#[derive(Default)]
struct Totals {
    requests: u64,
    samples: usize,
    cpu_ns: u64,
}

pub struct Recorder {
    session: Session,
    experimenter: Option<Box<dyn Experimenter>>,
    meta: Meta,
    writer: Writer,
    path: PathBuf,
    totals: Totals,
    warned: BTreeSet<String>,
    stop: Arc<AtomicBool>,
    toggle: Arc<AtomicBool>,
}

impl Recorder {
    /// Checks everything that can be checked before the target is touched.
    pub fn prepare(
        args: &RecordingArgs,
        mut host: Host,
        experimenter: Option<Box<dyn Experimenter>>,
        profiles: &Profiles,
    ) -> Result<Recorder> {
        if let Some(name) = &args.generation {
            host.generation = Some(profiles.generation(name)?.name.clone());
        }
        let rate = args.frequency.map(Rate::Frequency).or(args.period.map(Rate::Period));
        let options = Options {
            selection: args.target.selection(),
            wanted: Wanted {
                sample: split_events(&args.event),
                count: split_events(&args.count),
                rate,
                experiment: experimenter.is_some(),
            },
            proxy: args.target.proxy(profiles)?,
            max_routes: args.target.max_routes,
            debug_dirs: args.debug_dir.clone(),
        };
        options.selection.processes()?;
        let (stop, toggle) = (Arc::default(), Arc::default());
        for (signal, flag) in [(SIGINT, &stop), (SIGTERM, &stop), (SIGHUP, &stop), (SIGUSR1, &toggle)] {
            signal_hook::flag::register(signal, Arc::clone(flag))?;
        }
        let session = Session::prepare(options, &host, profiles)?;
        let writer = Writer::create(&args.output, args.force)?;
        let meta = Meta { host, labels: args.label.iter().cloned().collect(), ..Meta::fresh() };
        let (totals, warned) = Default::default();
        Ok(Recorder {
            session,
            experimenter,
            meta,
            writer,
            path: args.output.clone(),
            totals,
            warned,
            stop,
            toggle,
        })
    }

    /// Records until the time is up, the target has gone or a signal arrives.
    pub fn run(mut self, duration: Option<Duration>) -> Result<()> {
        self.session.start()?;
        self.write(Batch::default())?;
        let (program, processes) = (&self.meta.program, self.session.processes());
        let requests =
            self.meta.proxy.as_ref().map_or("stacks only".into(), |proxy| format!("{proxy} requests"));
        let until = duration
            .map_or("until it exits".into(), |time| format!("for {}", humantime::format_duration(time)));
        say(&format!(
            "recording {program} ({requests}, processes: {processes}) {until}; Ctrl-C ends it early"
        ));
        self.warn_of_gaps();

        let end_ns = duration.map_or(u64::MAX, |time| time.as_nanos().try_into().unwrap_or(u64::MAX));
        let (mut window_end_ns, mut found) = (WINDOW_NS, Batch::default());
        while !self.stop.load(SeqCst) && !self.session.is_over() && self.session.elapsed_ns() < end_ns {
            if self.toggle.swap(false, SeqCst) {
                self.session.set_probing(!self.session.is_probing());
                say(if self.session.is_probing() { "probes attached" } else { "probes detached" });
            }
            if self.session.elapsed_ns() >= window_end_ns {
                let batch = self.session.close_window();
                let Batch { rounds, observations, .. } = std::mem::take(&mut found);
                self.write(Batch { rounds, observations, ..batch })?;
                window_end_ns = (self.session.elapsed_ns() / WINDOW_NS + 1) * WINDOW_NS;
            }
            let left = window_end_ns.min(end_ns).saturating_sub(self.session.elapsed_ns());
            let Some(experimenter) = &mut self.experimenter else {
                self.session.wait(Duration::from_nanos(left));
                continue;
            };
            experimenter.step(&mut self.session, &mut found)?;
            if experimenter.describe().latency.passed_limit() {
                warn("latency passed --max-latency, so the experiment stops here");
                break;
            }
        }
        let put_back = self.experimenter.as_mut().map_or(Ok(()), |experimenter| experimenter.finish());
        let (elapsed_ns, batch) = (self.session.elapsed_ns() as f64, self.session.finish());
        self.write(Batch { rounds: found.rounds, observations: found.observations, ..batch })?;
        put_back?;
        self.conclude(elapsed_ns)
    }

    fn write(&mut self, mut batch: Batch) -> Result<()> {
        let before = self.meta.clone();
        self.session.describe(&mut self.meta);
        self.meta.experiment = self.experimenter.as_ref().map(|experimenter| experimenter.describe());
        batch.meta = (self.meta != before).then(|| self.meta.clone());
        self.writer.write(&batch)?;
        self.totals.samples += batch.samples.len();
        for window in &batch.windows {
            self.totals.requests += window.routes.values().map(|route| route.requests).sum::<u64>();
            self.totals.cpu_ns += window.target_cpu_ns.unwrap_or(0);
        }
        if self.totals.requests > 0 || self.totals.samples > 0 && self.meta.proxy.is_none() {
            self.writer.keep()?;
        }
        Ok(())
    }

    fn warn_of_gaps(&mut self) {
        let events = self.meta.events.iter();
        let absent = events.filter_map(|event| {
            Some(format!("{} is unavailable: {}", event.name, event.unavailable.as_ref()?))
        });
        for gap in absent.chain(self.meta.notes.iter().cloned()) {
            if self.warned.insert(gap.clone()) {
                warn(&gap);
            }
        }
    }

    fn conclude(mut self, elapsed_ns: f64) -> Result<()> {
        let Totals { requests, samples, cpu_ns } = self.totals;
        if let Some(status) =
            self.session.command.as_mut().and_then(|command| command.status()).filter(|s| !s.success())
        {
            warn(&format!("the command ended with {status}"));
        }
        match (requests, &self.meta.proxy) {
            (0, Some(_)) if samples == 0 || (cpu_ns as f64) < IDLE_CPU_SHARE * elapsed_ns => {
                bail!(IDLE_PROXY)
            }
            (0, Some(_)) => {
                warn("the target was busy and finished no request; check that it calls the probed functions")
            }
            (0, None) if samples == 0 => bail!(
                "the target is idle: it used {} of CPU and gave no sample; put it under load, or raise -F",
                nanoseconds(cpu_ns as f64)
            ),
            _ => {}
        }
        self.writer.keep()?;
        self.warn_of_gaps();
        say(&format!(
            "wrote {}: {requests} requests and {samples} samples in {}",
            self.path.display(),
            nanoseconds(elapsed_ns)
        ));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_part_events_except_inside_a_pmu() {
        assert_eq!(
            split_events(&["cs, cpu/event=1,umask=2/u,faults".into()]),
            ["cs", "cpu/event=1,umask=2/u", "faults"]
        );
    }

    #[test]
    fn durations_parse_as_typed() {
        for text in ["90", "90s", "1.5m", "1m 30s", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert!(["0", "-1", "soon", "", "nan"].iter().all(|text| parse_duration(text).is_err()));
    }
}
