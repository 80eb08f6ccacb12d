//! Groups recording files into parcels, each of which is sent to ClickHouse in one push, and times the
//! retries of a push that fails.

use super::client::Client;
use super::push::Pushed;
use super::schema::Fleet;
use crate::model::Recording;
use crate::store::reader;
use anyhow::Result;
use std::path::PathBuf;
use std::time::Duration;

/// The most recordings in a parcel. This limit and the next are judgements: ClickHouse prefers few large
/// inserts, but a whole parcel is decoded in memory, and is sent again after a failure.
const MAX_RECORDINGS: usize = 200;
/// The total size of files after which a parcel takes no more.
const MAX_PARCEL_BYTES: u64 = 4 << 20;

/// A file that could not be read as a recording.
pub struct Unreadable {
    pub file: PathBuf,
    pub error: anyhow::Error,
}

/// Exponential backoff from half a second to five minutes. Each wait has random jitter, so that many hosts do
/// not all retry at once.
pub struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Backoff {
        Backoff(Duration::from_millis(250))
    }

    pub fn next_wait(&mut self) -> Duration {
        self.0 = (self.0 * 2).min(Duration::from_secs(300));
        self.0.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// The recordings that are sent in one push.
#[derive(Default)]
pub struct Parcel {
    /// The file that each of `recordings` was read from.
    pub files: Vec<PathBuf>,
    pub recordings: Vec<Recording>,
    pub unreadable: Vec<Unreadable>,
}

impl Parcel {
    /// Reads files from the start of the list until the parcel is full.
    pub fn read(files: &[PathBuf]) -> Parcel {
        let (mut parcel, mut bytes) = (Parcel::default(), 0);
        for file in files.iter().take(MAX_RECORDINGS) {
            match reader::read(file) {
                Ok(recording) => {
                    parcel.recordings.push(recording);
                    parcel.files.push(file.clone());
                }
                Err(error) => parcel.unreadable.push(Unreadable { file: file.clone(), error }),
            }
            bytes += file.metadata().map_or(0, |metadata| metadata.len());
            if bytes > MAX_PARCEL_BYTES {
                break;
            }
        }
        parcel
    }

    pub fn send(&self, client: &Client, database: &str) -> Result<Pushed> {
        if self.recordings.is_empty() {
            Ok(Pushed::default())
        } else {
            Fleet::open(client.clone(), database)?.push(&self.recordings)
        }
    }
}
