//! Child processes that can't outlive their owner.

use anyhow::{Context, Result, ensure};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// Where a process may run. A measured process gets the last CPU, and what drives it the first.
#[derive(Clone, Copy)]
pub enum Cpus {
    Any,
    First,
    Last,
}

impl Cpus {
    fn set(self) -> libc::cpu_set_t {
        // SAFETY: all zeros is the empty set, and each index is below CPU_SETSIZE.
        unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of_val(&set), &mut set);
            let mut allowed = (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set));
            let chosen = match self {
                Cpus::Any => None,
                Cpus::First => allowed.next(),
                Cpus::Last => allowed.next_back(),
            };
            if let Some(cpu) = chosen {
                libc::CPU_ZERO(&mut set);
                libc::CPU_SET(cpu, &mut set);
            }
            set
        }
    }
}

pub struct Running {
    pub child: Child,
    stop: libc::c_int,
}

impl Running {
    /// `stop` is the signal that ends the process, when the value is dropped or the calling thread dies.
    pub fn start(command: &mut Command, cpus: Cpus, stop: libc::c_int) -> Result<Running> {
        let set = cpus.set();
        // SAFETY: the closure makes only system calls, which are safe after a fork.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, stop);
                libc::sched_setaffinity(0, size_of_val(&set), &set);
                Ok(())
            });
        }
        let child = command.stdin(Stdio::null()).spawn();
        Ok(Running { child: child.with_context(|| format!("can't run {:?}", command.get_program()))?, stop })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends the signal to the main thread, because wrk stops only if that thread is woken.
    pub fn signal(&mut self, signal: libc::c_int) {
        if self.is_alive() {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::syscall(libc::SYS_tgkill, self.pid(), self.pid(), signal) };
        }
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn wait(&mut self, limit: Duration) -> Result<ExitStatus> {
        let start = Instant::now();
        while self.is_alive() {
            ensure!(start.elapsed() < limit, "process {} is still running after {limit:?}", self.pid());
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(self.child.wait()?)
    }

    /// The ids of the process and of its children.
    pub fn family(&self) -> Vec<u32> {
        let pid = self.pid();
        let is_child = |other: &u32| {
            let status = std::fs::read_to_string(format!("/proc/{other}/status"));
            status.is_ok_and(|text| text.contains(&format!("\nPPid:\t{pid}\n")))
        };
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        std::iter::once(pid).chain(pids.filter(is_child)).collect()
    }

    /// The ids of the threads of the process and of its children.
    pub fn threads(&self) -> Vec<u32> {
        let tasks = |pid| std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        self.family()
            .into_iter()
            .flat_map(tasks)
            .filter_map(|task| task.file_name().to_str()?.parse().ok())
            .collect()
    }

    /// The kernel's count of the family's minor page faults.
    pub fn minor_faults(&self) -> u64 {
        let of = |pid: u32| {
            let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
            // The count is the eighth field after the name, which may itself have spaces and brackets.
            stat.rsplit_once(')')?.1.split_whitespace().nth(7)?.parse::<u64>().ok()
        };
        self.family().into_iter().filter_map(of).sum()
    }

    /// The scheduler's account of the family's CPU time.
    pub fn cpu_ns(&self) -> u64 {
        let of = |pid: u32| {
            let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
            // SAFETY: both calls write only to the locals that they are given.
            unsafe {
                if libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) == 0 {
                    libc::clock_gettime(clock, &mut time);
                }
            }
            time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
        };
        self.family().into_iter().map(of).sum()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal(self.stop);
        if self.wait(Duration::from_secs(5)).is_err() {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

/// The standard output of a command that must succeed.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.output().with_context(|| format!("can't run {:?}", command.get_program()))?;
    ensure!(
        done.status.success(),
        "{command:?} ended with {}:\n{}",
        done.status,
        String::from_utf8_lossy(&done.stderr)
    );
    Ok(String::from_utf8_lossy(&done.stdout).into())
}

pub fn is_root() -> bool {
    // SAFETY: it has no arguments and can't fail.
    unsafe { libc::geteuid() == 0 }
}

/// Also looks in `/usr/sbin`, which only root has on its path.
pub fn on_path(program: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into()])
        .map(|dir| dir.join(program))
        .find(|file| file.is_file())
}
