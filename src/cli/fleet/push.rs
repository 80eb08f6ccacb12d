use super::server::ServerArgs;
use crate::cli::capture::parse_duration;
use crate::cli::output::{progress, say, warn};
use crate::model::Recording;
use crate::store;
use crate::store::fleet::{Client, Fleet, Pushed, is_transient};
use crate::store::spool::Spool;
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A batch ends at this many recordings, or once its files have this many bytes.
const BATCH_RECORDINGS: usize = 200;
const BATCH_BYTES: u64 = 4 << 20;
const EXAMPLES: &str = "Examples:
  cachelens fleet push recordings/ --url https://clickhouse.example:8443 --credentials secret.txt
  cachelens fleet push today.clens --url http://localhost:8123 --spool /var/spool/cachelens";

/// Send recordings. One that is sent twice counts once
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Recordings, or folders of *.clens files
    #[arg(value_name = "FILE|DIR", required_unless_present = "spool")]
    files: Vec<PathBuf>,
    /// While the server is away, keep copies here. Each push also sends what is waiting here
    #[arg(long, value_name = "DIR")]
    spool: Option<PathBuf>,
    /// How long to go on trying a server that is away
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    retry_for: Duration,
    #[command(flatten)]
    server: ServerArgs,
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
pub struct Batch {
    pub files: Vec<PathBuf>,
    recordings: Vec<Recording>,
    pub unreadable: Vec<(PathBuf, anyhow::Error)>,
}

impl Batch {
    pub fn read(files: &[PathBuf]) -> Batch {
        let (mut batch, mut bytes) = (Batch::default(), 0);
        for file in files.iter().take(BATCH_RECORDINGS) {
            match store::read(file) {
                Ok(recording) => {
                    batch.recordings.push(recording);
                    batch.files.push(file.clone());
                }
                Err(error) => batch.unreadable.push((file.clone(), error)),
            }
            bytes += file.metadata().map_or(0, |found| found.len());
            if bytes > BATCH_BYTES {
                break;
            }
        }
        batch
    }

    pub fn send(&self, client: &Client, database: &str) -> Result<Pushed> {
        if self.recordings.is_empty() {
            Ok(Pushed::default())
        } else {
            Fleet::open(client.clone(), database)?.push(&self.recordings)
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let (client, spool) =
        (args.server.access.client(&args.server.url)?, args.spool.as_deref().map(Spool::open).transpose()?);
    let waiting = spool.iter().flat_map(Spool::files).collect::<Vec<_>>();
    let (files, mut done, mut all, mut unreadable) =
        ([waiting.clone(), store::list(&args.files)?].concat(), 0, Pushed::default(), 0);
    while done < files.len() {
        progress(&format!("{done} of {} recordings", files.len()));
        let (batch, mut backoff, start) = (Batch::read(&files[done..]), Backoff::new(), Instant::now());
        let pushed = loop {
            match (batch.send(&client, &args.server.access.database), &spool) {
                (Err(error), _) if is_transient(&error) && start.elapsed() < args.retry_for => {
                    warn(&format!("{error:#}"));
                    std::thread::sleep(
                        backoff.next_wait().min(args.retry_for.saturating_sub(start.elapsed())),
                    );
                }
                (Err(error), Some(spool)) if is_transient(&error) => {
                    files[done.max(waiting.len())..].iter().try_for_each(|file| spool.add(file))?;
                    warn(&format!("{} recordings wait in the spool for the next push", spool.files().len()));
                    return Ok(());
                }
                (result, _) => break result?,
            }
        };
        for (file, recording) in batch.files.iter().zip(&batch.recordings) {
            recording.damage.iter().for_each(|why| {
                warn(&format!(
                    "{}: {why}; sent its first {} windows",
                    file.display(),
                    recording.windows.len()
                ))
            });
        }
        batch.unreadable.iter().for_each(|(_, error)| warn(&format!("{error:#}")));
        batch
            .files
            .iter()
            .filter(|file| waiting.binary_search(file).is_ok())
            .for_each(|file| drop(std::fs::remove_file(file)));
        (all.new, all.known, unreadable) =
            (all.new + pushed.new, all.known + pushed.known, unreadable + batch.unreadable.len());
        done += batch.files.len() + batch.unreadable.len();
    }
    say(&format!("sent {} recordings; {} were there already", all.new, all.known));
    ensure!(
        unreadable == 0,
        "{unreadable} files could not be read, and were not sent; see the warnings above"
    );
    Ok(())
}
