//! Empties the agent's spool into ClickHouse, on a thread of its own.

use super::Shared;
use crate::cli::fleet::push::{Backoff, Batch};
use crate::cli::output::{say, warn};
use crate::store::fleet::Client;
use crate::store::spool::Spool;
use std::sync::mpsc::Receiver;

/// Sends until `finished`, which has a message for each new recording, closes. Even a lasting error is tried again,
/// since it may be mended.
pub fn forever(client: Client, database: String, spool: Spool, finished: Receiver<()>, shared: Shared) {
    let (mut backoff, mut last_error) = (Backoff::new(), None);
    loop {
        let files = spool.files();
        shared.update(|metrics| metrics.status.unsent = files.len());
        if files.is_empty() && finished.recv().is_err() {
            return;
        }
        let batch = Batch::read(&files);
        match batch.send(&client, &database) {
            Ok(_) => {
                batch
                    .unreadable
                    .iter()
                    .filter(|file| file.0.exists())
                    .for_each(|(_, error)| warn(&format!("{error:#}")));
                let mut done = batch.files.iter().chain(batch.unreadable.iter().map(|file| &file.0));
                if done.all(|file| std::fs::remove_file(file).is_ok() || !file.exists()) {
                    last_error.take().iter().for_each(|_| say("ClickHouse is taking recordings again"));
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
