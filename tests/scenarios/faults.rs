//! Reloads, kills, full disks and tight limits. The target must not notice, and the file must tell the truth.

use crate::support::{Desk, counts, fails, find, number, until};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Running, Server, Workload};
use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

crate::scenarios! {
    ten_reloads_and_an_upgrade_fail_no_request: [Alone, Root, Nginx],
    kill_9_at_any_moment_leaves_no_trace: [Alone, Root, Nginx, Bpftool, Realtime],
    ctrl_z_takes_the_probes_out_until_the_job_resumes: [Root, Nginx],
    blocked_output_takes_the_probes_out_and_sigterm_still_ends_it: [Root, Nginx],
    requests_that_die_with_their_worker_are_unanswered: [Root, Nginx],
    a_full_disk_keeps_what_was_written: [Root, Nginx, Namespaces],
    a_stopped_profiler_counts_what_it_dropped: [Alone, Root, Speed],
    an_exit_that_a_full_buffer_hid_still_ends_the_recording: [Alone, Root],
    descriptor_limits_are_met_or_named: [Root, Pingora],
    a_rate_above_the_kernels_limit_is_clamped: [Alone, Root],
}

/// Masters that have left their parent, and so are not ended with it.
struct Daemons(Vec<i32>);

impl Daemons {
    fn signal(&self, which: usize, signal: i32) {
        // SAFETY: it takes no pointer, and the id is from the pid file of a master that we started.
        unsafe { libc::kill(self.0[which], signal) };
    }
}

impl Drop for Daemons {
    fn drop(&mut self) {
        (0..self.0.len()).for_each(|which| self.signal(which, libc::SIGTERM));
    }
}

fn ten_reloads_and_an_upgrade_fail_no_request(desk: &Desk) -> Result<()> {
    // NGINX upgrades only as a daemon, so the lab's gives way to one with the same files.
    let mut server = Server::start(Kind::Fl1, 2, Cpus::Any)?;
    server.process.signal(libc::SIGTERM);
    server.process.wait(Duration::from_secs(10))?;
    let (conf, program) = (server.dir().join("nginx.conf"), desk.path("nginx"));
    std::fs::write(&conf, std::fs::read_to_string(&conf)?.replace("daemon off", "daemon on"))?;
    let install = || {
        std::fs::copy(Kind::Fl1.program().unwrap_or_default(), desk.path("new"))
            .and_then(|_| std::fs::rename(desk.path("new"), &program))
    };
    install()?;
    Command::new(&program)
        .arg("-p")
        .arg(server.dir())
        .args(["-e", "log", "-c", "nginx.conf"])
        .stderr(Stdio::null())
        .status()?;
    let master = || std::fs::read_to_string(server.dir().join("nginx.pid")).ok()?.trim().parse::<i32>().ok();
    until("the master", || master().is_some())?;
    let (mut masters, done, mut served) = (Daemons(Vec::from_iter(master())), AtomicBool::new(false), 0);
    let ask = |path| {
        lab::get(server.address, "zone1.example", path).map(|response| assert_eq!(response.status, 200))
    };

    let report = desk.watch(&masters.0[0].to_string(), "", || {
        served = std::thread::scope(|scope| {
            let client = scope.spawn(|| {
                (0..1_000_000)
                    .take_while(|_| !done.load(SeqCst))
                    .try_fold(0, |count, _| ask("/api").map(|()| count + 1))
            });
            for _ in 0..10 {
                masters.signal(0, libc::SIGHUP);
                sleep(Duration::from_millis(400));
            }
            let upgraded = install().map_err(Into::into).and_then(|()| {
                masters.signal(0, libc::SIGUSR2);
                until("the new master", || master().is_some_and(|pid| pid != masters.0[0]))
            });
            masters.0.extend(master().filter(|_| upgraded.is_ok()));
            sleep(Duration::from_millis(500));
            masters.signal(0, libc::SIGQUIT);
            masters.0.remove(0);
            sleep(Duration::from_millis(500));
            done.store(true, SeqCst);
            upgraded.and(client.join().expect("every response was a 200"))
        })?;
        (0..50).try_for_each(|_| ask("/ping"))
    })?;
    let [("/api", counted), ("/ping", 50)] = counts(&report)[..] else {
        anyhow::bail!("{:?}", counts(&report))
    };
    let gap_ns = 1e3 * number(&find(&report["losses"], "name", "unprobed-microseconds")?["count"]);
    let cheapest_ns = number(&crate::support::route(&report, "/api")?["cpu_ns"]["p50"]) / 4.0;
    eprint!("({counted} of {served}, with a gap of {:.1} ms) ", gap_ns / 1e6);
    assert!(counted <= served && (served - counted) as f64 <= gap_ns / cheapest_ns);
    Ok(())
}

/// The code of each of the family's files, and where it may run.
fn fingerprint(server: &Server) -> Result<Vec<(String, Vec<u8>)>> {
    let of = |pid: u32| {
        let (status, memory) = (
            std::fs::read_to_string(format!("/proc/{pid}/status"))?,
            std::fs::File::open(format!("/proc/{pid}/mem"))?,
        );
        let mut code = Vec::new();
        for line in std::fs::read_to_string(format!("/proc/{pid}/maps"))?
            .lines()
            .filter(|line| line.contains("r-xp") && line.contains("nginx"))
        {
            let [start, end] =
                [0, 1].map(|at| u64::from_str_radix(line.split(['-', ' ']).nth(at).unwrap_or_default(), 16));
            let (start, from) = (start?, code.len());
            code.resize(from + (end? - start) as usize, 0);
            memory.read_exact_at(&mut code[from..], start)?;
        }
        Ok((
            status.lines().find(|line| line.starts_with("Cpus_allowed:")).context("no affinity")?.to_owned(),
            code,
        ))
    };
    server.process.family().into_iter().map(of).collect()
}

/// The ids of the programs, maps and links that have our prefix or belong to our programs.
fn loaded() -> BTreeSet<String> {
    let list = |kind| {
        lab::output(Command::new(lab::on_path("bpftool").unwrap_or_default()).args([kind, "show"]))
            .unwrap_or_default()
    };
    let text = list("prog") + &list("map");
    text.lines()
        .filter(|line| line.contains("name cl_") || line.contains("name cachelen"))
        .map(Into::into)
        .collect()
}

/// The environment variable `KILLS` sets how many times cachelens is killed.
fn kill_9_at_any_moment_leaves_no_trace(desk: &Desk) -> Result<()> {
    let kills = std::env::var("KILLS").map_or(Ok(4), |kills| kills.parse())?;
    let server = Server::start(Kind::Fl1, 2, Cpus::Any)?;
    let load = Load::start(&server, &[("/api", 2)], 900)?;
    let (before, others, mut random) = (fingerprint(&server)?, loaded(), fastrand::Rng::with_seed(9));
    for kill in 0..kills {
        let command =
            ["record --budget off", "sensitivity --yes --method evict", "record", "sensitivity --yes"]
                [kill % 4];
        let mut command = desk.command(&format!("{command} -p {} -o {kill}.clens", server.pid()));
        let mut running = Running::start(
            command.stderr(std::fs::File::create(desk.path("said"))?),
            Cpus::Any,
            libc::SIGKILL,
        )?;
        let (end, mut live) = (Instant::now() + Duration::from_millis(random.u64(..4500)), None);
        while Instant::now() < end {
            live = live
                .or(desk.read("said")?.contains("\nrecording").then(Instant::now))
                .or(desk.read("said")?.starts_with("recording").then(Instant::now));
            sleep(Duration::from_millis(1));
        }
        ensure!(running.is_alive(), "{}", desk.read("said")?);
        running.signal(libc::SIGKILL);
        let recorded_s = live.map(|since| since.elapsed().as_secs_f64());
        running.wait(Duration::from_secs(20))?;
        until("the kernel to free our programs", || loaded().is_subset(&others))?;
        ensure!(fingerprint(&server)? == before, "kill {kill} changed the target");
        if let Some(recorded_s) = recorded_s {
            let report = desk.report(&format!("{kill}.clens"))?;
            assert!(
                report["damage"].is_string() && recorded_s - number(&report["duration_ns"]) / 1e9 < 2.5,
                "kill {kill} after {recorded_s} s"
            );
        }
    }
    load.stop().map(drop)
}

fn ctrl_z_takes_the_probes_out_until_the_job_resumes(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 300)?;
    let unprobed = fingerprint(&server)?;
    let is_probed = || fingerprint(&server).is_ok_and(|code| code != unprobed);
    for (command, ends_there) in [("record --budget off", false), ("sensitivity --yes --method evict", true)]
    {
        let mut command = desk.command(&format!("{command} -d 5m --force -p {} -o a.clens", server.pid()));
        // The kernel discards Ctrl-Z for a process group that has no parent in its session to resume it.
        let mut recorder = lab::Recorder::start(command.process_group(0))?;
        let status = format!("/proc/{}/status", recorder.process.pid());
        until("a request to be recorded", || desk.report("a.clens").is_ok_and(|it| !counts(&it).is_empty()))?;
        recorder.process.signal(libc::SIGTSTP);
        until("it to stop", || {
            std::fs::read_to_string(&status).is_ok_and(|text| text.contains("(stopped)"))
        })?;
        assert!(!is_probed());
        recorder.process.signal(libc::SIGCONT);
        if ends_there {
            recorder.finish()?;
        } else {
            until("the probes to return", is_probed)?;
            recorder.stop()?;
        }
        assert!(desk.report("a.clens")?["damage"].is_null());
        std::fs::remove_file(desk.path("a.clens"))?;
    }
    Ok(())
}

fn blocked_output_takes_the_probes_out_and_sigterm_still_ends_it(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 300)?;
    let unprobed = fingerprint(&server)?;
    let is_probed = || fingerprint(&server).is_ok_and(|code| code != unprobed);
    for is_drained in [true, false] {
        let (mut reader, mut writer) = std::io::pipe()?;
        let mut filler = {
            // SAFETY: it takes no pointer, and the pipe is open.
            let capacity = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
            vec![b'.'; capacity.try_into()?]
        };
        writer.write_all(&filler)?;
        let mut command =
            desk.command(&format!("record --budget off --force -p {} -o a.clens", server.pid()));
        let mut recorder = Running::start(
            command.stdout(std::process::Stdio::null()).stderr(writer),
            Cpus::Any,
            libc::SIGKILL,
        )?;
        until("the probes to go in", is_probed)?;
        until("the probes to come out", || !is_probed())?;
        sleep(Duration::from_secs(1));
        if is_drained {
            reader.read_exact(&mut filler)?;
            until("the probes to return", is_probed)?;
        }
        recorder.signal(libc::SIGTERM);
        assert!(recorder.wait(Duration::from_secs(30))?.success());
        let report = desk.report("a.clens")?;
        assert!(report["damage"].is_null() && report["notes"].to_string().contains("output was blocked"));
        assert!(number(&report["measured_share"]) < 0.9, "{}", report["measured_share"]);
        assert_eq!(crate::support::route(&report, "/api")?["unanswered"], 0.0);
    }
    Ok(())
}

fn requests_that_die_with_their_worker_are_unanswered(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let report = desk.watch(&server.pid(), "", || {
        let mut stream = std::net::TcpStream::connect(server.address)?;
        stream.write_all(b"GET /stuck HTTP/1.1\r\nHost: zone1.example\r\n\r\n")?;
        sleep(Duration::from_secs(1));
        let worker = server.process.family().into_iter().find(|&pid| pid != server.process.pid());
        // SAFETY: it takes no pointer, and the id is that of a child of the server that we started.
        unsafe { libc::kill(worker.context("no worker")? as i32, libc::SIGKILL) };
        sleep(Duration::from_millis(1200));
        Ok(())
    })?;
    assert_eq!(find(&report["outlasted"], "route", "/stuck")?["requests"], 1);
    Ok(())
}

fn a_full_disk_keeps_what_was_written(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 120)?;
    desk.write("disk/.keep", "")?;
    let line = format!("record --budget off -F 199 -d 100s -p {} -o disk/a.clens", server.pid());
    let script = format!(
        "mount -t tmpfs -o size=16k none disk; trap 'cp disk/a.clens .' EXIT; {} {line}",
        crate::support::CACHELENS
    );
    fails(
        &mut desk.after("unshare -m", &script, "--version"),
        2,
        &["keeps what was written", "free some space"],
    )?;
    let report = desk.report("a.clens")?;
    assert!(report["damage"].is_string() && counts(&report)[0].1 > 0);
    Ok(())
}

fn a_stopped_profiler_counts_what_it_dropped(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    let target = workload.start(&["deep", "300"])?;
    let mut recorder = desk.start(&format!("record -F 1999 -p {} -o a.clens", target.pid()))?;
    for (signal, ms) in [(libc::SIGSTOP, 2000), (libc::SIGCONT, 300)] {
        recorder.process.signal(signal);
        sleep(Duration::from_millis(ms));
    }
    recorder.stop()?;
    let report = desk.report("a.clens")?;
    let timer = find(&report["events"], "name", "cpu-clock")?;
    let attempted_s = (number(&timer["samples"]) + number(&timer["lost"])) / 1999.0;
    assert!(
        number(&timer["lost"]) > 0.0
            && (attempted_s * 1e9 / number(&report["cpu"]["target_ns"]) - 1.0).abs() < 0.2,
        "{timer}"
    );
    Ok(())
}

fn an_exit_that_a_full_buffer_hid_still_ends_the_recording(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    // There are many, because a few of their small records may fit in the room that the samples leave.
    let mut targets = (0..300 / lab::slowness())
        .map(|_| Running::start(Command::new("sleep").arg("100"), Cpus::Any, libc::SIGKILL))
        .collect::<Result<Vec<_>>>()?;
    targets.push(workload.start(&["deep", "300"])?);
    let pids: Vec<_> = targets.iter().map(|target| target.pid().to_string()).collect();
    let mut recorder = desk.start(&format!("record -F 1999 -p {} -o a.clens", pids.join(",")))?;
    recorder.process.signal(libc::SIGSTOP);
    sleep(Duration::from_secs(2));
    drop(targets);
    recorder.process.signal(libc::SIGCONT);
    assert!(recorder.process.wait(Duration::from_secs(30))?.success());
    let lost = desk.report("a.clens")?["losses"].take();
    assert!(lab::is_emulated() || find(&lost, "name", "ring-full").is_ok(), "{lost}");
    Ok(())
}

fn descriptor_limits_are_met_or_named(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl2, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 600)?;
    let line = format!(
        "record --names-only --budget off -d {}ms -p {} -o a.clens",
        500 * lab::slowness(),
        server.pid()
    );
    fails(&mut desk.after("", "ulimit -n 16", &line), 4, &["ulimit -n"])?;
    lab::output(&mut desk.after("", "ulimit -Sn 64", &line.replace("a.clens", "b.clens")))?;
    let cpus = std::thread::available_parallelism()?.get();
    lab::output(&mut desk.after("", &format!("ulimit -n {}", 96 + 16 * cpus), &line))?;
    assert!(desk.folded("a.clens")?.share("tokio") > 0.9 && counts(&desk.report("a.clens")?)[0].1 > 0);
    Ok(())
}

fn a_rate_above_the_kernels_limit_is_clamped(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    // At its limit the kernel throttles the timer on an idle CPU, so a target that mostly sleeps may get no
    // sample.
    let target = workload.start(&["split"])?;
    desk.run(&format!("record -F 2000000 -d 300ms -p {} -o a.clens", target.pid()))?;
    let report = desk.report("a.clens")?;
    assert!(
        find(&report["events"], "name", "cpu-clock")?["caveats"]
            .to_string()
            .contains("the kernel limits sampling to"),
        "{}",
        report["events"]
    );
    Ok(())
}
