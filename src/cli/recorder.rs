//! The loop that writes a window each second, for `record` and `sensitivity`.

use super::capture::{CaptureArgs, Purpose};
use super::output::{progress, say, warn};
use super::steersman::Steersman;
use crate::capture::Session;
use crate::host::privilege::Capability;
use crate::model::units::{figure, nanoseconds};
use crate::model::{Batch, Host, IDLE_PROXY, Meta, UNREADABLE_ROUTES, Window};
use crate::profiles::Profiles;
use crate::store::Writer;
use anyhow::{Result, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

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
    #[command(flatten)]
    pub capture: CaptureArgs,
}

/// Root renames and removes files in another user's folder only by these capabilities.
pub fn needs_to_write_in(folder: Option<&Path>) -> &'static [Capability] {
    let folder = folder.filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    // SAFETY: it has no arguments and can't fail.
    let is_ours = folder.metadata().is_ok_and(|found| found.uid() == unsafe { libc::geteuid() });
    if is_ours { &[] } else { &[Capability::CAP_DAC_OVERRIDE, Capability::CAP_FOWNER] }
}

#[derive(Default)]
struct Totals {
    requests: u64,
    samples: usize,
    cpu_ns: u64,
}

pub struct Recorder<'p> {
    session: Session,
    experiment: Option<Steersman<'p>>,
    meta: Meta,
    writer: Writer,
    path: PathBuf,
    duration: Option<Duration>,
    totals: Totals,
    warned: BTreeSet<String>,
    stop: Arc<AtomicBool>,
    toggle: Arc<AtomicBool>,
}

impl<'p> Recorder<'p> {
    pub fn prepare(
        args: &RecordingArgs,
        host: Host,
        purpose: Purpose,
        experiment: Option<Steersman<'p>>,
        profiles: &Profiles,
    ) -> Result<Recorder<'p>> {
        let (stop, toggle, duration) = (Arc::default(), Arc::default(), purpose.duration);
        for (signal, flag) in [(SIGINT, &stop), (SIGTERM, &stop), (SIGHUP, &stop), (SIGUSR1, &toggle)] {
            signal_hook::flag::register(signal, Arc::clone(flag))?;
        }
        let (session, meta) = args.capture.prepare(host, purpose, profiles)?;
        let writer = Writer::create(&args.output, args.force)?;
        let (totals, warned) = Default::default();
        Ok(Recorder {
            session,
            experiment,
            meta,
            writer,
            path: args.output.clone(),
            duration,
            totals,
            warned,
            stop,
            toggle,
        })
    }

    /// Records until the time is up, the target has gone or a signal arrives.
    pub fn run(mut self) -> Result<()> {
        let duration = self.duration;
        self.session.start()?;
        // An experiment goes on changing the target's scheduling and allocation.
        if self.experiment.is_none() {
            self.session.drop_privileges(needs_to_write_in(self.path.parent()))?;
        }
        self.write(Batch::default())?;
        let (program, processes) = (&self.meta.program, self.session.processes());
        let requests =
            self.meta.proxy.as_ref().map_or("stacks only".into(), |proxy| format!("{proxy} requests"));
        let until = duration
            .map_or("until it exits".into(), |time| format!("for {}", humantime::format_duration(time)));
        let budget = self.meta.budget.map_or(String::new(), |budget| {
            format!(
                ", budget: {}%{}",
                figure(100.0 * budget.share),
                if budget.covers_sampling { "" } else { " beside the sampling" }
            )
        });
        say(&format!(
            "recording {program} ({requests}, processes: {processes}{budget}) {until}; Ctrl-C ends it early"
        ));
        self.warn_of_gaps();

        let end_ns = duration.map_or(u64::MAX, |time| time.as_nanos().try_into().unwrap_or(u64::MAX));
        let mut found = Batch::default();
        while !self.stop.load(SeqCst) && !self.session.is_over() && self.session.elapsed_ns() < end_ns {
            if self.toggle.swap(false, SeqCst) {
                self.session.set_probing(!self.session.is_probing());
                say(if self.session.is_probing() { "probes attached" } else { "probes detached" });
            }
            if self.session.window_left().is_zero() {
                let batch = self.session.close_window();
                self.write(batch.with_findings(std::mem::take(&mut found)))?;
                self.warn_of_gaps();
                // A command shares the terminal.
                if self.session.command.is_none() {
                    let Totals { requests, samples, .. } = self.totals;
                    let of = duration.map_or(String::new(), |time| format!(" of {}", time.as_secs()));
                    let so_far = self.experiment.as_ref().and_then(Steersman::progress);
                    let so_far = so_far.unwrap_or(format!("{requests} requests and {samples} samples"));
                    progress(&format!("{}{of} s: {so_far}", self.session.elapsed_ns() / 1_000_000_000));
                }
            }
            let Some(experiment) = &mut self.experiment else {
                self.session.wait(
                    Duration::from_nanos(end_ns.saturating_sub(self.session.elapsed_ns()))
                        .min(self.session.window_left()),
                );
                continue;
            };
            if experiment.experimenter.has_enough() {
                break;
            }
            experiment.experimenter.step(&mut self.session, &mut found)?;
            if experiment.experimenter.describe().latency.passed_limit() {
                warn("latency passed --max-latency, so the experiment stops here");
                break;
            }
        }
        let put_back = self
            .experiment
            .as_mut()
            .map_or(Ok(()), |experiment| experiment.experimenter.finish(&mut self.session, &mut found));
        let (elapsed_ns, batch) = (self.session.elapsed_ns() as f64, self.session.finish());
        self.write(batch.with_findings(found))?;
        put_back?;
        self.conclude(elapsed_ns)
    }

    fn write(&mut self, mut batch: Batch) -> Result<()> {
        ensure!(
            self.totals.requests > 0 || !batch.windows.iter().any(Window::has_unreadable_routes),
            UNREADABLE_ROUTES
        );
        let before = self.meta.clone();
        self.session.describe(&mut self.meta);
        self.meta.experiment = self.experiment.as_ref().map(|experiment| experiment.experimenter.describe());
        batch.meta = (self.meta != before).then(|| self.meta.clone());
        self.writer.write(&batch)?;
        self.experiment.iter_mut().for_each(|experiment| experiment.review(&batch));
        self.totals.samples += batch.samples.len();
        for window in &batch.windows {
            self.totals.requests += window.routes.values().map(|route| route.requests).sum::<u64>();
            self.totals.requests += window.unfinished.values().map(|route| route.requests).sum::<u64>();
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
