//! Sending files a parcel at a time, and waiting between tries.

use super::client::Client;
use super::push::Pushed;
use super::schema::Fleet;
use crate::model::Recording;
use crate::store::reader;
use anyhow::Result;
use std::path::PathBuf;
use std::time::Duration;

/// A parcel ends at this many recordings, or once its files have this many bytes.
const MOST_RECORDINGS: usize = 200;
const MOST_BYTES: u64 = 4 << 20;

pub struct Unreadable {
    pub file: PathBuf,
    pub error: anyhow::Error,
}

/// Waits that double, each of a random length so that a fleet does not come back all at once.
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

/// The recordings that one request to the server carries.
#[derive(Default)]
pub struct Parcel {
    pub files: Vec<PathBuf>,
    pub recordings: Vec<Recording>,
    pub unreadable: Vec<Unreadable>,
}

impl Parcel {
    /// Reads as many of the first files as fit.
    pub fn read(files: &[PathBuf]) -> Parcel {
        let (mut parcel, mut bytes) = (Parcel::default(), 0);
        for file in files.iter().take(MOST_RECORDINGS) {
            match reader::read(file) {
                Ok(recording) => {
                    parcel.recordings.push(recording);
                    parcel.files.push(file.clone());
                }
                Err(error) => parcel.unreadable.push(Unreadable { file: file.clone(), error }),
            }
            bytes += file.metadata().map_or(0, |found| found.len());
            if bytes > MOST_BYTES {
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
