//! Sends the agent's finished recordings to ClickHouse, on a thread of its own. They wait in a spool folder,
//! and are removed from it once the server has them.

use super::SharedMetrics;

use crate::cli::output::{say, warn};
use crate::store::fleet::{Backoff, Client, Parcel};
use crate::store::spool::Spool;
use std::collections::BTreeSet;
use std::sync::mpsc::Receiver;

/// Sends the spooled recordings, a parcel (one HTTP request's worth) at a time. `finished` gets a message for
/// each new recording, and the loop ends when that channel is closed and the spool is empty. Even an error
/// that looks permanent is retried, since an operator may fix its cause. A file that can't be read stays
/// in the spool, for a later release or another user to send.
pub fn send_forever(
    client: Client,
    database: String,
    spool: Spool,
    finished: Receiver<()>,
    shared: SharedMetrics,
) {
    let (mut backoff, mut last_error) = (Backoff::new(), None);
    let mut unreadable = BTreeSet::new();
    loop {
        let mut files = spool.files();
        shared.update(|metrics| metrics.status.unsent = files.len());
        unreadable.retain(|file| files.binary_search(file).is_ok());
        files.retain(|file| !unreadable.contains(file));
        if files.is_empty() && finished.recv().is_err() {
            return;
        }
        let parcel = Parcel::read(&files);
        // The cap on the folder may have removed a file since it was listed.
        for skipped in parcel.unreadable.iter().filter(|skipped| skipped.file.exists()) {
            warn(&format!("{:#}; it stays in the spool", skipped.error));
            unreadable.insert(skipped.file.clone());
        }
        match parcel.send(&client, &database) {
            Ok(_) => {
                if parcel.files.iter().all(|file| std::fs::remove_file(file).is_ok() || !file.exists()) {
                    if last_error.take().is_some() {
                        say("ClickHouse is taking recordings again");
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
