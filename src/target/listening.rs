//! Tells whether a process is a server.

use super::process::live_dir;
use crate::model::Pid;
use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader};

/// A server opens its listeners before its connections, so they are among its first descriptors.
const DESCRIPTORS_READ: usize = 4096;
/// The state of a listening socket in `/proc/net/tcp`.
const LISTEN: &str = "0A";

/// Whether the process holds a listening TCP socket.
pub fn listens_on_tcp(pid: Pid) -> bool {
    let Some(dir) = live_dir(pid) else { return false };
    let descriptors =
        fs::read_dir(format!("{dir}/fd")).into_iter().flatten().flatten().take(DESCRIPTORS_READ);
    let inode = |entry: fs::DirEntry| {
        Some(
            fs::read_link(entry.path())
                .ok()?
                .to_str()?
                .strip_prefix("socket:[")?
                .strip_suffix(']')?
                .to_owned(),
        )
    };
    let sockets: HashSet<String> = descriptors.filter_map(inode).collect();
    let has_listener = |file| {
        // The kernel lists the listeners first, and may have a million connections after them.
        let lines = BufReader::new(file).lines().map_while(Result::ok).skip(1);
        let mut listeners = lines.take_while(|line| line.split_whitespace().nth(3) == Some(LISTEN));
        listeners.any(|line| line.split_whitespace().nth(9).is_some_and(|inode| sockets.contains(inode)))
    };
    let open = |table| fs::File::open(format!("{dir}/net/{table}")).ok();
    !sockets.is_empty() && ["tcp", "tcp6"].into_iter().filter_map(open).any(has_listener)
}
