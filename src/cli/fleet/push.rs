//! Implements `cachelens fleet push`, which sends recordings to ClickHouse a parcel (one HTTP request's
//! worth) at a time. If the server is unreachable, `--spool` keeps copies for the next push.

use super::server::ServerArgs;
use crate::cli::capture::parse_duration;
use crate::cli::output::{progress, say, warn};
use crate::store;
use crate::store::fleet::{Backoff, Client, Parcel, Pushed};
use crate::store::is_transient;
use crate::store::spool::Spool;
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::{Duration, Instant};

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

/// Sends a parcel, and retries after transient errors until `--retry-for` has passed.
fn send(parcel: &Parcel, client: &Client, args: &Args) -> Result<Pushed> {
    let (mut backoff, start) = (Backoff::new(), Instant::now());
    loop {
        match parcel.send(client, &args.server.access.database) {
            Err(error) if is_transient(&error) && start.elapsed() < args.retry_for => {
                warn(&format!("{error:#}"));
                std::thread::sleep(backoff.next_wait().min(args.retry_for.saturating_sub(start.elapsed())));
            }
            result => return result,
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let client = args.server.access.client(&args.server.url)?;
    let spool = args.spool.as_deref().map(Spool::open).transpose()?;
    let spooled: Vec<PathBuf> = spool.iter().flat_map(Spool::files).collect();
    let files = [spooled.clone(), store::list(&args.files)?].concat();
    let (mut done, mut unreadable, mut total) = (0, 0, Pushed::default());
    while done < files.len() {
        progress(&format!("{done} of {} recordings", files.len()));
        let parcel = Parcel::read(&files[done..]);
        let pushed = match (send(&parcel, &client, &args), &spool) {
            (Err(error), Some(spool)) if is_transient(&error) => {
                files[done.max(spooled.len())..].iter().try_for_each(|file| spool.add(file))?;
                warn(&format!("{} recordings wait in the spool for the next push", spool.files().len()));
                return Ok(());
            }
            (result, _) => result?,
        };
        for recording in &parcel.recordings {
            if let Some(why) = recording.damage {
                warn(&format!(
                    "{}: {why}; sent its first {} windows",
                    recording.file,
                    recording.windows.len()
                ));
            }
        }
        parcel.unreadable.iter().for_each(|skipped| warn(&format!("{:#}", skipped.error)));
        for file in parcel.files.iter().filter(|file| spooled.binary_search(file).is_ok()) {
            let _ = std::fs::remove_file(file);
        }
        total.new += pushed.new;
        total.known += pushed.known;
        unreadable += parcel.unreadable.len();
        done += parcel.files.len() + parcel.unreadable.len();
    }
    say(&format!("sent {} recordings; {} were there already", total.new, total.known));
    ensure!(
        unreadable == 0,
        "{unreadable} files could not be read, and were not sent; see the warnings above"
    );
    Ok(())
}
