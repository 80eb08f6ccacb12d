//! Sends the agent's finished recordings to ClickHouse or to an OpenTelemetry collector, on a thread for
//! each. They wait in a spool folder, and are removed from it once the server has them.

use super::SharedMetrics;
use crate::analysis::{Extent, Filter, Profile};
use crate::cli::output::{say, warn};
use crate::model::{EventUse, Recording};
use crate::render::export::otlp::Otlp;
use crate::store::Collector;
use crate::store::fleet::{Backoff, Client, Parcel};
use crate::store::spool::Spool;
use anyhow::Result;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;

pub enum Destination {
    ClickHouse { client: Client, database: String },
    Collector(Collector),
}

/// An OTLP request with a profile for each event that has samples, or `None` if none has.
fn profiles_of(recording: &Recording) -> Option<Vec<u8>> {
    let mut otlp = Otlp::default();
    for event in recording.meta.events.iter().filter(|event| event.usage == EventUse::Sampled) {
        let filter = Filter { event: Some(event.name.clone()), ..Filter::default() };
        if let Ok(profile) = Profile::new(&[recording], &filter) {
            otlp.add(&profile, Extent::of([recording], &filter).time_range());
        }
    }
    otlp.finish()
}

impl Destination {
    fn name(&self) -> &'static str {
        match self {
            Destination::ClickHouse { .. } => "ClickHouse",
            Destination::Collector(_) => "the collector",
        }
    }

    /// The name of this destination's spool, in the agent's folder.
    pub fn spool_name(&self) -> &'static str {
        match self {
            Destination::ClickHouse { .. } => "unsent",
            Destination::Collector(_) => "unsent-otlp",
        }
    }

    /// Reads the recordings to send next. A collector can't detect duplicates, so it gets one at a time.
    fn next_parcel(&self, files: &[PathBuf]) -> Parcel {
        match self {
            Destination::ClickHouse { .. } => Parcel::read(files),
            Destination::Collector(_) => Parcel::read(files.get(..1).unwrap_or_default()),
        }
    }

    fn send(&self, parcel: &Parcel, shared: &SharedMetrics) -> Result<()> {
        match self {
            Destination::ClickHouse { client, database } => parcel.send(client, database).map(drop),
            Destination::Collector(collector) => {
                for request in parcel.recordings.iter().filter_map(profiles_of) {
                    if let Some(why) = collector.send(&request)? {
                        warn(&format!("{why}; that recording is not sent again"));
                        shared.update(|metrics| metrics.status.push_failures += 1);
                    }
                }
                Ok(())
            }
        }
    }
}

/// Sends the spooled recordings, a parcel (one push's worth) at a time. `finished` gets a message for each
/// new recording, and the loop ends when that channel is closed and the spool is empty. Even an error that
/// looks permanent is retried, since an operator may fix its cause. A file that can't be read stays in the
/// spool, for a later release or another user to send.
pub fn send_forever(destination: Destination, spool: Spool, finished: Receiver<()>, shared: SharedMetrics) {
    let (mut backoff, mut last_error) = (Backoff::new(), None);
    let mut unreadable = BTreeSet::new();
    loop {
        let mut files = spool.files();
        shared.update(|metrics| metrics.status.unsent.insert(destination.name(), files.len()));
        unreadable.retain(|file| files.binary_search(file).is_ok());
        files.retain(|file| !unreadable.contains(file));
        if files.is_empty() && finished.recv().is_err() {
            return;
        }
        let parcel = destination.next_parcel(&files);
        // The cap on the folder may have removed a file since it was listed.
        for skipped in parcel.unreadable.iter().filter(|skipped| skipped.file.exists()) {
            warn(&format!("{:#}; it stays in the spool", skipped.error));
            unreadable.insert(skipped.file.clone());
        }
        match destination.send(&parcel, &shared) {
            Ok(()) => {
                if parcel.files.iter().all(|file| std::fs::remove_file(file).is_ok() || !file.exists()) {
                    if last_error.take().is_some() {
                        say(&format!("{} is taking recordings again", destination.name()));
                    }
                    backoff = Backoff::new();
                    continue;
                }
            }
            Err(error) => {
                let why = format!("{error:#}");
                if last_error.replace(why.clone()) != Some(why.clone()) {
                    warn(&why);
                }
            }
        }
        shared.update(|metrics| metrics.status.push_failures += 1);
        std::thread::sleep(backoff.next_wait());
    }
}
