//! `--method resctrl` against a double of the kernel's file system. No real cache is allocated.

mod mount;
mod rules;

use crate::support::{Desk, fails, number, until};
use anyhow::{Result, ensure};
use lab::{Cpus, Recorder, Running, Workload};
use mount::Mounted;
use rules::Resctrl;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;

crate::scenarios! {
    fewer_ways_give_the_planted_slowdown_on_amd_and_on_intel_with_cdp: [Alone, Root, Fuse, Watchpoints, Speed],
    a_kill_at_any_step_leaves_the_allocation_as_it_was: [Root, Fuse],
    a_later_run_restores_what_a_dead_watchdog_could_not: [Root, Fuse],
    what_resctrl_refuses_is_explained_and_changes_nothing: [Alone, Root, Fuse],
    latency_is_watched_while_occupancy_settles: [Alone, Root, Fuse, Speed],
}

/// A target that is already in a monitor group of a control group with limits of its own.
fn placed(desk: &Desk, tree: Resctrl) -> Result<(Running, Resctrl)> {
    placed_with_cost(desk, tree, "15")
}

/// A request takes `micros`, times the byte in the file `dial`.
fn placed_with_cost(desk: &Desk, mut tree: Resctrl, micros: &str) -> Result<(Running, Resctrl)> {
    desk.write("dial", [1])?;
    let target =
        Workload::build("requests")?.start(&["dialled", micros, &desk.path("dial").to_string_lossy()])?;
    let (cache, id) = (if tree.cdp { "L3DATA" } else { "L3" }, tree.domains[0]);
    tree.make("proxy").unwrap();
    tree.groups.get_mut("proxy").unwrap().monitor_groups.push("worker".into());
    tree.write("proxy/schemata", &format!("{cache}:{id}=ff0\nMB:{id}=50\n")).unwrap();
    for tasks in ["proxy/tasks", "proxy/mon_groups/worker/tasks"] {
        tree.write(tasks, &target.pid().to_string()).unwrap();
    }
    Ok((target, tree))
}

fn experiment(desk: &Desk, target: &Running, flags: &str) -> Command {
    let mut command = desk.command(&format!(
        "sensitivity -y --resctrl tree --max-overhead off -p {} --force -o a.clens {flags}",
        target.pid()
    ));
    command.args(Workload::MARKERS).env("RUNTIME_DIRECTORY", desk.path("run")).stdout(Stdio::null());
    command
}

fn journals(desk: &Desk) -> usize {
    desk.path("run").read_dir().map_or(0, Iterator::count)
}

fn fewer_ways_give_the_planted_slowdown_on_amd_and_on_intel_with_cdp(desk: &Desk) -> Result<()> {
    for (amd, is_watched) in [(true, true), (false, true), (false, false)] {
        let (target, before) = placed(desk, Resctrl::new(amd, !amd))?;
        let _debugger = (!is_watched).then(|| lab::DebugRegisters::take(target.pid()));
        let (pid, dial) = (target.pid(), std::fs::File::options().write(true).open(desk.path("dial"))?);
        let (note, noted) = channel();
        let mounted = Mounted::new(&desk.path("tree"), before.clone(), move |tree| {
            dial.write_at(&[if tree.ways_of(pid) < 4 { 8 } else { 1 }], 0).unwrap();
            let bandwidth = tree.groups[&tree.tasks[&pid].0].schemata[&("MB".into(), tree.domains[0])];
            let elsewhere = tree.ways_in(tree.domains[tree.domains.len() - 1], pid);
            note.send((tree.ways_of(pid), (bandwidth, elsewhere))).unwrap();
        })?;
        let (flags, method) = match (amd, is_watched) {
            (true, _) => ("-d 14s --method resctrl", "resctrl"),
            (false, true) => ("-d 14s", "watch"),
            (false, false) => ("-d 7s", "resctrl"),
        };
        Recorder::start(&mut experiment(desk, &target, flags))?.finish()?;
        assert_eq!((mounted.now(), journals(desk)), (before, 0));

        // The limit on bandwidth, and the ways of a domain in which nothing is timed, stay as they were.
        let (mut ways, others): (Vec<_>, Vec<_>) = noted.try_iter().unzip();
        assert!(others.iter().all(|&other| other == (50, 16)), "{others:?}");
        ways.sort();
        ways.dedup();
        assert_eq!(ways, [0, 1, 2, 4, 8][usize::from(!amd)..]);
        let found = desk.report("a.clens")?["sensitivity"].take();
        assert!(found["method"] == method && found["finding"] == "sensitive", "{found}");
        assert!(
            number(&found["cold_ratio"]["value"]) > 3.0 && found["functions"][0]["name"].is_string(),
            "{found}"
        );
        let held_bytes = number(&found["host_cache_bytes"]["value"]);
        assert!(held_bytes < (rules::MOST_HELD_BYTES + 2 * rules::WAY_BYTES) as f64, "{found}");
        let gen13 = crate::support::find(&found["generations"], "name", "gen13")?;
        let is_large = number(&found["working_set_bytes"]["value"]) >= (4 * rules::WAY_BYTES) as f64;
        if is_watched {
            // The slowdown is planted in arithmetic, so the size is small and the timed cost still stands.
            assert!(!is_large && number(&gen13["cost_ratio"]["value"]) > 3.0, "{found}");
        } else {
            // Intel's least allocation is already more than Gen 13's share.
            assert!(is_large && gen13["basis"] == "bound" && gen13["cost_ratio"].is_null(), "{found}");
        }
    }
    Ok(())
}

fn a_kill_at_any_step_leaves_the_allocation_as_it_was(desk: &Desk) -> Result<()> {
    let (target, before) = placed(desk, Resctrl::new(true, false))?;
    // Making the group, setting it, moving in, each of five allocations, and then the three steps of putting it back.
    let kills = (1..=8).map(|step| (step, false)).chain((1..=3).map(|step| (step, true)));
    for (step, on_the_way_out) in kills {
        let ((reach, reached), (resume, resumed)) = (channel(), channel::<()>());
        let (pid, mut entered, mut left) = (target.pid(), false, step);
        let mounted = Mounted::new(&desk.path("tree"), before.clone(), move |tree| {
            let at_home = tree.tasks.get(&pid).is_some_and(|place| place.0 == "proxy");
            entered |= !at_home;
            if left > 0 && (!on_the_way_out || entered && at_home) {
                left -= 1;
                if left == 0 && reach.send(()).is_ok() {
                    let _ = resumed.recv();
                }
            }
        })?;
        let mut command = experiment(desk, &target, if on_the_way_out { "-d 500ms" } else { "-d 60s" });
        let mut run = Running::start(command.stderr(Stdio::null()), Cpus::Any, libc::SIGKILL)?;
        reached.recv_timeout(Duration::from_secs(60))?;
        run.signal(libc::SIGKILL);
        drop((resume, run));
        until("the watchdog", || journals(desk) == 0)?;
        assert_eq!(mounted.now(), before, "after a kill at step {step}, on the way out: {on_the_way_out}");
    }
    Ok(())
}

fn a_later_run_restores_what_a_dead_watchdog_could_not(desk: &Desk) -> Result<()> {
    let (target, before) = placed(desk, Resctrl::new(true, false))?;
    let mounted = Mounted::new(&desk.path("tree"), before.clone(), |_| {})?;
    let mut run = Recorder::start(&mut experiment(desk, &target, "-d 60s"))?;
    until("a limit", || mounted.now().ways_of(target.pid()) < 8)?;
    let restore = || lab::output(desk.command("restore").env("RUNTIME_DIRECTORY", desk.path("run")));
    restore()?;
    ensure!(mounted.now() != before, "`restore` undid a run that was still going");

    run.process.signal(libc::SIGSTOP);
    let watchdog = run.process.family()[1];
    lab::output(Command::new("sh").args(["-c", &format!("kill -9 {watchdog}")]))?;
    run.process.signal(libc::SIGKILL);
    drop(run);
    assert!(mounted.now() != before && journals(desk) == 1);
    restore()?;
    assert_eq!((mounted.now(), journals(desk)), (before, 0));
    Ok(())
}

fn what_resctrl_refuses_is_explained_and_changes_nothing(desk: &Desk) -> Result<()> {
    let (target, tree) = placed(desk, Resctrl::new(false, false))?;
    fails(&mut experiment(desk, &target, "--method resctrl"), 4, &["no resctrl", "--method evict"])?;
    let mut exclusive = tree.clone();
    exclusive.groups.get_mut("proxy").unwrap().exclusive = true;
    for (before, why) in
        [(Resctrl { most_groups: 2, ..tree.clone() }, "Out of CLOSIDs"), (exclusive, "exclusive")]
    {
        let mounted = Mounted::new(&desk.path("tree"), before.clone(), |_| {})?;
        fails(&mut experiment(desk, &target, ""), 4, &[why, "--method evict"])?;
        assert_eq!((mounted.now(), journals(desk)), (before, 0));
    }
    let _mounted = Mounted::new(&desk.path("tree"), Resctrl { stuck: true, ..tree }, |_| {})?;
    lab::output(&mut experiment(desk, &target, "-d 3s --method resctrl"))?;
    let found = desk.report("a.clens")?["sensitivity"].take();
    assert!(found["status"] == "inconclusive" && found["reason"].to_string().contains("settle"), "{found}");
    Ok(())
}

/// Occupancy never settles here, so every request that a narrow mask slows is served while cachelens waits for it.
fn latency_is_watched_while_occupancy_settles(desk: &Desk) -> Result<()> {
    let (target, tree) = placed_with_cost(desk, Resctrl::new(true, false), "1000")?;
    let before = Resctrl { stuck: true, ..tree };
    let (pid, dial) = (target.pid(), std::fs::File::options().write(true).open(desk.path("dial"))?);
    let mounted = Mounted::new(&desk.path("tree"), before.clone(), move |tree| {
        dial.write_at(&[if tree.ways_of(pid) < 6 { 255 } else { 1 }], 0).unwrap();
    })?;
    let said =
        Recorder::start(&mut experiment(desk, &target, "-d 30s --method resctrl --max-latency 100ms"))?
            .finish()?;
    let found = desk.report("a.clens")?["sensitivity"].take();
    assert!(said.contains("--max-latency") && found["rounds"]["unsettled"] == 0, "{said}{found}");
    assert_eq!((mounted.now(), journals(desk)), (before, 0));
    Ok(())
}
