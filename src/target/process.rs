//! Reads what `/proc` says of a process and its threads.

use crate::model::{Pid, Tid};
use std::fs;

/// The flag of a kernel thread, from the kernel's `include/linux/sched.h`.
const PF_KTHREAD: u64 = 0x20_0000;

/// Fields of `/proc/PID/stat`.
#[derive(Debug, PartialEq)]
pub struct Stat {
    pub name: String,
    pub parent: Pid,
    pub kernel_thread: bool,
    /// Whether the process has exited, with all its threads, and waits to be reaped.
    pub dead: bool,
    /// The user and system CPU time, in clock ticks.
    pub cpu_ticks: u64,
    pub last_cpu: u32,
}

pub fn stat(pid: Pid) -> Option<Stat> {
    parse_stat(&read(&format!("/proc/{pid}/stat"))?)
}

pub fn thread_stat(pid: Pid, tid: Tid) -> Option<Stat> {
    parse_stat(&read(&format!("/proc/{pid}/task/{tid}/stat"))?)
}

/// Reads a file, replacing any invalid UTF-8, since names in `/proc` may be any bytes.
pub(super) fn read(path: &str) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

fn parse_stat(text: &str) -> Option<Stat> {
    let (head, rest) = text.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    // Fields are numbered as in proc(5).
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    Some(Stat {
        name: head.split_once('(')?.1.into(),
        parent: Pid(number(4)? as u32),
        kernel_thread: number(9)? & PF_KTHREAD != 0,
        dead: matches!(fields[0], "Z" | "X") && number(20)? <= 1,
        cpu_ticks: number(14)? + number(15)?,
        last_cpu: number(39)? as u32,
    })
}

fn numbered_entries<Id: std::str::FromStr>(dir: &str) -> Vec<Id> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn all() -> Vec<Pid> {
    numbered_entries("/proc")
}

pub fn threads(pid: Pid) -> Vec<Tid> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

pub fn status_field(id: Tid, name: &str) -> Option<String> {
    let status = read(&format!("/proc/{id}/status"))?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

/// A folder of `/proc` that shows the process's memory. The process's own folder shows none once its main
/// thread exits, so another thread's is then used.
pub fn live_dir(pid: Pid) -> Option<String> {
    let alive = |id: &Tid| fs::read_link(format!("/proc/{id}/exe")).is_ok();
    let id = Some(pid.main_thread()).filter(alive).or_else(|| threads(pid).into_iter().find(alive))?;
    Some(format!("/proc/{id}"))
}

pub fn executable_name(pid: Pid) -> Option<String> {
    let path = fs::read_link(format!("{}/exe", live_dir(pid)?)).ok()?;
    Some(base_name(&path.to_string_lossy()).into())
}

pub(super) fn base_name(path: &str) -> &str {
    path.trim_end_matches(" (deleted)").rsplit('/').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_brackets_and_spaces() {
        let own = read("/proc/self/stat").unwrap();
        let stat = parse_stat(&format!("1 (a) S 9 (b) {}", own.rsplit_once(") ").unwrap().1)).unwrap();
        assert_eq!(
            (stat.name.as_str(), stat.parent),
            ("a) S 9 (b", Pid(std::os::unix::process::parent_id()))
        );
        assert!(!stat.dead && !stat.kernel_thread);
    }
}
