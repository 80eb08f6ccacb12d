//! Sends the agent's finished recordings to ClickHouse, on a thread of its own. They wait in a spool folder,
//! and are removed from it once the server has them.

use super::SharedMetrics;

use crate::cli::output::{say, warn};
use crate::store::fleet::{Backoff, Client, Parcel};
use crate::store::spool::Spool;
use std::sync::mpsc::Receiver;

/// Sends the spooled recordings, a parcel (one HTTP request's worth) at a time. `finished` gets a message for
/// each new recording, and the loop ends when that channel is closed and the spool is empty. Even an error
/// that looks permanent is retried, since an operator may fix its cause.
pub fn send_forever(
    client: Client,
    database: String,
    spool: Spool,
    finished: Receiver<()>,
    shared: SharedMetrics,
) {
    let (mut backoff, mut last_error) = (Backoff::new(), None);
    loop {
        let files = spool.files();
        shared.update(|metrics| metrics.status.unsent = files.len());
        if files.is_empty() && finished.recv().is_err() {
            return;
        }
        let parcel = Parcel::read(&files);
        match parcel.send(&client, &database) {
            Ok(_) => {
                parcel
                    .unreadable
                    .iter()
                    .filter(|skipped| skipped.file.exists())
                    .for_each(|skipped| warn(&format!("{:#}", skipped.error)));
                let mut handled_files =
                    parcel.files.iter().chain(parcel.unreadable.iter().map(|skipped| &skipped.file));
                if handled_files.all(|file| std::fs::remove_file(file).is_ok() || !file.exists()) {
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
