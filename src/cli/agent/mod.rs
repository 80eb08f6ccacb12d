//! Implements `cachelens agent`, which records continuously into a folder, serves Prometheus metrics and
//! sends finished recordings to ClickHouse and to an OpenTelemetry collector.
//!
//! Capture starts afresh for each recording, so that unwind tables, routes and the calibration of the probes'
//! cost never grow stale.

mod curves;
mod sender;
mod serve;

use super::capture::{BudgetArgs, CaptureArgs, CurveArgs, Purpose, parse_duration, signal_flag};
use super::fleet::server::AccessArgs;
use super::output::{Warnings, say, warn};
use super::watch_feedback::WatchFeedback;
use crate::capture::Step;
use crate::host::Machine;
use crate::host::kernel::check_host;
use crate::host::privilege::{self, Capability, capabilities_to_restart, capabilities_to_write_in};
use crate::model::units::parse_size;
use crate::profiles::Profiles;
use crate::render::prometheus::Metrics;
use crate::store::{Archive, Collector, Writer};
use anyhow::{Context, Result, ensure};
use sender::Destination;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

const EXAMPLES: &str = "Examples:
  cachelens agent --name nginx --dir /var/lib/cachelens
  cachelens agent --name nginx --dir /var/lib/cachelens --label site=ams --url https://clickhouse.example:8443
  cachelens agent --pod 'edge/proxy-*' --dir /var/lib/cachelens --miss-curve --rotate 1m --otlp http://localhost:4318";

/// Record without end and within the budget, serve Prometheus metrics, and send recordings to ClickHouse or by OTLP
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where to keep recordings
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// The length of each recording
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_duration)]
    rotate: Duration,
    /// Remove the oldest recordings to stay under this
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_disk_cap)]
    max_disk: u64,
    /// Where to serve /metrics
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:9464")]
    listen: SocketAddr,
    /// End a route's series once it has had no request for this long
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = parse_duration)]
    route_expiry: Duration,
    /// Send each recording's profiles to this OpenTelemetry collector, by OTLP over HTTP. It takes --ca-file and $OTEL_EXPORTER_OTLP_HEADERS
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    curve: CurveArgs,
    #[command(flatten)]
    capture: CaptureArgs,
    /// Send each recording to this ClickHouse server
    #[arg(long, help_heading = "ClickHouse")]
    url: Option<String>,
    #[command(flatten)]
    access: AccessArgs,
}

impl Args {
    fn destinations(&self) -> Result<Vec<Destination>> {
        let mut all = Vec::new();
        if let Some(url) = &self.url {
            all.push(Destination::ClickHouse {
                client: self.access.client(url)?,
                database: self.access.database.clone(),
            });
        }
        if let Some(url) = &self.otlp {
            all.push(Destination::Collector(Collector::new(url, self.access.ca_file.as_deref())?));
        }
        Ok(all)
    }
}

fn parse_disk_cap(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?).filter(|&bytes| bytes >= 64 << 10).ok_or("give 64 KiB or more, like 500MB".into())
}

/// The metrics, which the recorder and the other threads update and the server reads.
#[derive(Clone)]
pub struct SharedMetrics(Arc<Mutex<Metrics>>);

impl SharedMetrics {
    fn update<T>(&self, change: impl FnOnce(&mut Metrics) -> T) -> T {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Agent<'a> {
    args: &'a Args,
    profiles: &'a Profiles,
    /// The folder of recordings, with its spools of those that are still to be sent.
    archive: Archive,
    shared: SharedMetrics,
    stop: Arc<AtomicBool>,
    warnings: Warnings,
}

impl Agent<'_> {
    /// Trims the folder to its size cap, and updates the status metrics. `partial` is the file being written.
    fn publish(&mut self, processes: usize, partial: Option<&Path>) {
        self.archive.unreadable.drain(..).for_each(|why| warn(&format!("{why:#}; it is kept as it is")));
        let disk_bytes = self.archive.trim(partial);
        self.shared.update(|metrics| {
            metrics.end_routes_quiet_for(self.args.route_expiry, Instant::now());
            let status = &mut metrics.status;
            status.processes = processes;
            status.disk_bytes = disk_bytes;
            status.dropped_unsent = self.archive.dropped_unsent;
        });
    }

    /// Makes one recording. It ends early if the file grows too large, or if the proxy exits, so that a
    /// restarted proxy gets a recording with fresh metadata.
    fn record(&mut self, path: &Path) -> Result<()> {
        let (args, host) = (self.args, Machine::this().describe(self.profiles));
        // A debugger that holds the debug registers for a while must not stop the recordings.
        let experimenter = args.curve.watch(&args.budget, &args.capture.target).unwrap_or_else(|why| {
            self.warnings.warn_once(&format!("{why:#}"));
            None
        });
        let mut feedback = experimenter.is_some().then(|| WatchFeedback::new(self.profiles));
        let purpose = Purpose {
            budget: Some(&args.budget),
            duration: Some(args.rotate),
            experimenter,
            is_experiment: false,
        };
        let mut recorder = args.capture.prepare(host, purpose, self.stop.clone(), self.profiles)?;
        let mut writer = Writer::create_own(path, false)?;
        let mut route_names = Vec::new();
        let first_batch = recorder.start()?;
        recorder.session.drop_privileges(
            &[capabilities_to_write_in(Some(&args.dir)), &capabilities_to_restart()].concat(),
        )?;
        writer.write(&first_batch)?;
        feedback.iter_mut().for_each(|feedback| feedback.review(&first_batch, &mut recorder));
        say(&format!("recording {} into {}", recorder.meta().program, path.with_extension("").display()));
        loop {
            if recorder.session.process_count() == 0 || self.archive.is_too_large(path) {
                recorder.stop();
            }
            let batch = match recorder.advance()? {
                Step::Waited => continue,
                Step::Closed(batch) => batch,
                Step::Ended => return Ok(()),
            };
            route_names.extend(batch.routes.iter().cloned());
            self.shared
                .update(|metrics| metrics.add_batch(&batch, recorder.meta(), &route_names, Instant::now()));
            writer.write(&batch)?;
            writer.keep()?;
            feedback.iter_mut().for_each(|feedback| feedback.review(&batch, &mut recorder));
            self.publish(recorder.session.process_count(), Some(path));
            recorder.meta().notes.iter().for_each(|note| self.warnings.warn_once(note));
        }
    }

    fn sleep_unless_stopped(&self, seconds: u32) {
        (0..10 * seconds)
            .take_while(|_| !self.stop.load(SeqCst))
            .for_each(|_| std::thread::sleep(Duration::from_millis(100)));
    }
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    ensure!(
        !args.capture.target.is_command(),
        "the agent follows a proxy that something else starts; choose it with --name, --cgroup or --pod"
    );
    let selection = args.capture.target.selection();
    args.capture.check(profiles)?;
    check_host(&Machine::this())?;
    let destinations = args.destinations()?;
    let listener = TcpListener::bind(args.listen)
        .with_context(|| format!("can't listen on {}; choose another --listen", args.listen))?;
    let spool_names: Vec<_> = destinations.iter().map(Destination::spool_name).collect();
    let archive = Archive::open(&args.dir, args.max_disk, &spool_names)?;
    let shared =
        SharedMetrics(Arc::new(Metrics::new(args.capture.target.routes()?.most_named() as usize).into()));
    let stop = signal_flag(&[SIGINT, SIGTERM, SIGHUP])?;
    say(&format!("serving http://{}/metrics", listener.local_addr()?));

    let write_capabilities = capabilities_to_write_in(Some(&args.dir));
    let served_metrics = shared.clone();
    spawn_unprivileged(&[], move || {
        serve::serve_forever(listener, || served_metrics.update(|metrics| metrics.text()))
    });
    let start_sender = |(destination, spool)| {
        let ((notify, finished), shared) = (mpsc::sync_channel(1), shared.clone());
        spawn_unprivileged(write_capabilities, move || {
            sender::send_forever(destination, spool, finished, shared)
        });
        notify
    };
    let senders: Vec<_> = destinations.into_iter().zip(archive.spools.clone()).map(start_sender).collect();
    let (curves, finished) = mpsc::channel();
    if args.curve.miss_curve {
        let (profiles, shared) = (profiles.clone(), shared.clone());
        spawn_unprivileged(write_capabilities, move || curves::analyse_forever(finished, profiles, shared));
    } else {
        drop(finished);
    }
    let mut agent = Agent { args: &args, profiles, archive, shared, stop, warnings: Warnings::default() };
    let mut has_recorded = false;
    while !agent.stop.load(SeqCst) {
        agent.publish(0, None);
        if let Err(absent) = selection.processes() {
            // A name, a cgroup or a pod can match a new process later, but a list of pids never will.
            if !selection.can_gain_processes() {
                ensure!(has_recorded, absent);
                break;
            }
            agent.shared.update(|metrics| metrics.sensitivity = None);
            agent.warnings.warn_once(&format!("waiting for the target: {absent:#}"));
            agent.sleep_unless_stopped(1);
            continue;
        }
        let path = agent.archive.next_path();
        match agent.record(&path).and_then(|()| agent.archive.finish(&path)) {
            Ok(()) => {
                has_recorded = true;
                let _ = curves.send(path.with_extension(""));
            }
            Err(error) if !has_recorded && selection.processes().is_ok() => return Err(error),
            // A full disk or a restarting proxy may be temporary, so the agent tries again. If the proxy is
            // still there it waits first, because starting a capture costs too much to do in a tight loop.
            Err(error) => {
                warn(&format!("{error:#}"));
                agent.archive.recover(&path).unwrap_or_else(|error| warn(&format!("{error:#}")));
                agent.sleep_unless_stopped(if selection.processes().is_ok() { 30 } else { 0 });
            }
        }
        for sender in &senders {
            let _ = sender.try_send(());
        }
    }
    // The senders get five seconds to finish. Anything still unsent is sent when the agent next starts.
    let is_sending = || agent.archive.spools.iter().any(|spool| !spool.files().is_empty());
    (0..50).take_while(|_| is_sending()).for_each(|_| std::thread::sleep(Duration::from_millis(100)));
    Ok(())
}

/// Starts a thread that drops all but `capabilities` before it works. Threads that talk to the network must
/// not keep the privileges that capture needs.
fn spawn_unprivileged(capabilities: &'static [Capability], work: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || match privilege::keep_exactly(capabilities.iter().copied()) {
        Ok(()) => work(),
        Err(error) => warn(&format!("{error:#}")),
    });
}
