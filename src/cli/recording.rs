//! Runs the loop that records into one file, for `record` and `sensitivity`, and reports its progress. The
//! target is the program being profiled, and a batch holds about a second of its measurements.

use super::capture::{CaptureArgs, Purpose, signal_flag};
use super::output::{Warnings, print_document, progress, say, say_document, warn};
use super::watch_feedback::WatchFeedback;
use crate::analysis::Report;
use crate::capture::{Experimenter, Recorder, Step};
use crate::host::privilege::{capabilities_to_open_events, capabilities_to_write_in};
use crate::model::units::{figure, nanoseconds};
use crate::model::{Batch, Host, IDLE_PROXY, Meta, Window};
use crate::profiles::Profiles;
use crate::render::report::{brief, describe_unavailable};
use crate::store::{self, Writer};
use anyhow::{Result, bail};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

/// The share of one CPU below which a proxy that finished no request counts as idle. Above it, the likelier
/// explanation is that the probes are on the wrong functions. The value only chooses between the two, and
/// leaves room for an idle proxy's timers.
const IDLE_CPU_SHARE: f64 = 0.01;

#[derive(clap::Args)]
pub struct RecordingArgs {
    /// The recording to write [default: PROGRAM-DATE-TIME.clens, in UTC]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    pub capture: CaptureArgs,
}

/// The totals of what has been written to the recording so far.
#[derive(Default)]
struct Written {
    requests: u64,
    samples: usize,
    target_cpu_ns: u64,
    duration_ns: u64,
}

impl Written {
    fn add(&mut self, batch: &Batch) {
        let sum = |field: fn(&Window) -> u64| batch.windows.iter().map(field).sum::<u64>();
        self.requests += sum(Window::requests_seen);
        self.samples += batch.samples.len();
        self.target_cpu_ns += sum(|window| window.target_cpu_ns.unwrap_or(0));
        self.duration_ns += sum(|window| window.duration_ns);
    }

    fn counts(&self) -> String {
        format!("{} requests and {} samples", self.requests, self.samples)
    }

    /// Fails if the target was idle, since the recording would then say nothing.
    fn check_target_worked(&self, meta: &Meta) -> Result<()> {
        let was_idle = (self.target_cpu_ns as f64) < IDLE_CPU_SHARE * self.duration_ns as f64;
        match (self.requests, &meta.proxy) {
            (0, Some(_)) if self.samples == 0 || was_idle => bail!(IDLE_PROXY),
            (0, Some(_)) => {
                warn("the target was busy and finished no request; check that it calls the probed functions")
            }
            (0, None) if self.samples == 0 => bail!(
                "the target is idle: it used {} of CPU and gave no sample; put it under load, or raise -F",
                nanoseconds(self.target_cpu_ns as f64)
            ),
            _ => {}
        }
        Ok(())
    }
}

/// Says that the probes are live. Scripts wait for this line, which starts with `recording`.
fn announce(recorder: &Recorder, duration: Option<Duration>) {
    let Meta { program, proxy, budget, .. } = recorder.meta();
    let unknown = if recorder.session.is_on_trial() { "any HTTP requests" } else { "stacks only" };
    let requests = proxy.as_ref().map_or(unknown.into(), |proxy| format!("{proxy} requests"));
    let until =
        duration.map_or("until it exits".into(), |time| format!("for {}", humantime::format_duration(time)));
    let budget = budget.map_or(String::new(), |budget| {
        let sampling_note = if budget.covers_sampling { "" } else { " beside the sampling" };
        format!(", budget: {}%{sampling_note}", figure(100.0 * budget.share))
    });
    let processes = recorder.session.process_count();
    say(&format!(
        "recording {program} ({requests}, processes: {processes}{budget}) {until}; Ctrl-C ends it early"
    ));
}

/// Warns, once each, of the events that are unavailable and of the recording's notes.
fn warn_of_gaps(meta: &Meta, warnings: &mut Warnings) {
    let events = meta.events.iter();
    let unavailable =
        events.filter_map(|event| Some((event.name.as_str(), event.unavailable.as_ref()?.to_string())));
    describe_unavailable(unavailable).iter().for_each(|warning| warnings.warn_once(warning));
    meta.notes.iter().for_each(|note| warnings.warn_once(note));
}

/// A name in the current folder, made of the program's name and the time.
fn default_output(program: &str) -> PathBuf {
    let words: Vec<_> =
        program.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':', 'Z'], "");
    let name = if words.is_empty() { "cachelens".into() } else { words.join("-") };
    format!("{name:.40}-{}.clens", time.replace('T', "-")).into()
}

impl RecordingArgs {
    /// Records, and then prints the recording's report.
    pub fn record(&self, host: Host, purpose: Purpose, profiles: &Profiles) -> Result<()> {
        // A command that `record` launches keeps standard output to itself, for a pipe to read.
        let is_output_taken = self.capture.target.is_command() && !purpose.is_experiment;
        let path = self.record_to_file(host, purpose, profiles)?;
        // The recording is made, so a file that has since been moved away must not turn that into a failure.
        let recordings = store::read_all(&[path]).inspect_err(|error| warn(&format!("no report: {error:#}")));
        let Ok(recordings) = recordings else { return Ok(()) };
        let document = brief(&Report::new(&recordings, profiles));
        if is_output_taken {
            say_document(&document);
            return Ok(());
        }
        print_document(&document)
    }

    /// Records until the time is up, the target exits, the experiment has enough data or a signal arrives.
    /// Returns the file's path.
    fn record_to_file(&self, host: Host, purpose: Purpose, profiles: &Profiles) -> Result<PathBuf> {
        let interrupted = signal_flag(&[SIGINT, SIGTERM, SIGHUP])?;
        let toggle_requested = signal_flag(&[SIGUSR1])?;
        let duration = purpose.duration;
        let experimenter = purpose.experimenter.as_ref();
        let mut feedback =
            experimenter.is_some_and(Experimenter::watches).then(|| WatchFeedback::new(profiles));
        let mut recorder = self.capture.prepare(host, purpose, interrupted, profiles)?;
        // A file that the user named is made first, so that no command is launched if it can't be. The default
        // name needs the program's, which is known only once the recording has started.
        let named_writer = self.output.as_ref().map(|path| Writer::create(path, self.force)).transpose()?;
        let first_batch = recorder.start()?;
        let output = self.output.clone().unwrap_or_else(|| default_output(&recorder.meta().program));
        let mut writer = named_writer.map_or_else(|| Writer::create(&output, self.force), Ok)?;
        // A cache experiment keeps its privileges, to go on changing scheduling and cache allocation.
        if recorder.meta().experiment.is_none() {
            let to_watch = if feedback.is_some() { capabilities_to_open_events() } else { &[] };
            recorder
                .session
                .drop_privileges(&[capabilities_to_write_in(output.parent()), to_watch].concat())?;
        }
        writer.write(&first_batch)?;
        feedback.iter_mut().for_each(|feedback| feedback.review(&first_batch, &mut recorder));
        announce(&recorder, duration);
        let mut written = Written::default();
        let mut warnings = Warnings::default();
        warn_of_gaps(recorder.meta(), &mut warnings);

        loop {
            if toggle_requested.swap(false, SeqCst) {
                let attaches = !recorder.session.is_probing();
                recorder.session.set_probing(attaches);
                say(if attaches { "probes attached" } else { "probes detached" });
            }
            let batch = match recorder.advance()? {
                Step::Waited => continue,
                Step::Closed(batch) => batch,
                Step::Ended => break,
            };
            writer.write(&batch)?;
            written.add(&batch);
            // The file is kept only once it has something worth reading.
            if written.requests > 0 || written.samples > 0 && recorder.meta().proxy.is_none() {
                writer.keep()?;
            }
            if batch.last {
                continue;
            }
            feedback.iter_mut().for_each(|feedback| feedback.review(&batch, &mut recorder));
            warn_of_gaps(recorder.meta(), &mut warnings);
            // A command that cachelens launched shares the terminal, so no progress is drawn over its output.
            if recorder.session.command.is_none() {
                let of_total = duration.map_or(String::new(), |time| format!(" of {}", time.as_secs()));
                let so_far = feedback.as_ref().and_then(WatchFeedback::progress).unwrap_or(written.counts());
                progress(&format!("{}{of_total} s: {so_far}", written.duration_ns / 1_000_000_000));
            }
        }

        if recorder.meta().experiment.as_ref().is_some_and(|experiment| experiment.latency.reached_limit()) {
            warn("latency reached --max-latency, so the experiment stops here");
        }
        let status = recorder.session.command.as_mut().and_then(|command| command.status());
        if let Some(status) = status.filter(|status| !status.success()) {
            warn(&format!("the command ended with {status}"));
        }
        written.check_target_worked(recorder.meta())?;
        writer.keep()?;
        warn_of_gaps(recorder.meta(), &mut warnings);
        let duration = nanoseconds(written.duration_ns as f64);
        say(&format!("wrote {}: {} in {duration}", output.display(), written.counts()));
        Ok(output)
    }
}
