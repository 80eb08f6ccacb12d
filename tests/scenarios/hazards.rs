//! Programs that have misled other profilers into wrong or missing names.

use crate::support::{Desk, Folded, counts};
use anyhow::Result;
use lab::{Cpus, Running, Workload};
use std::process::Command;

crate::scenarios! {
    short_processes_are_named_and_forgotten: [Alone, Root],
    a_process_outlives_its_parent_and_its_main_thread: [Alone, Root],
    a_swapped_library_never_takes_anothers_names: [Alone, Root, Compiler],
    every_linker_and_kind_of_executable_is_translated: [Root, Lld],
    stripped_code_does_not_take_its_neighbours_name: [Root, Compiler],
    large_frames_and_callbacks_are_crossed: [Root],
    thousands_of_paths_never_swap_leaves: [Alone, Root],
    two_events_keep_their_own_weights: [Alone, Root, Compiler],
    lua_frames_survive_each_state_of_the_vm: [Root, Luajit],
}

fn profile(desk: &Desk, workload: &Workload, flags: &str, args: &str, ms: u32) -> Result<Folded> {
    let mut record = desk
        .command(&format!("record -F 999 {flags} --force -o a.clens -- {} {args}", workload.path.display()));
    lab::output(record.env("MS", ms.to_string()))?;
    desk.folded("a.clens")
}

fn short_processes_are_named_and_forgotten(desk: &Desk) -> Result<()> {
    let workload = Workload::build("hazards")?;
    let stacks =
        profile(desk, &workload, "", &format!("brief {}", 100 / lab::slowness()), 50 * lab::slowness())?;
    assert!(stacks.share("planted_spin") > 0.85, "{}", stacks.share("planted_spin"));

    let mut record = desk.command("record -F 999 -o b.clens -- sh -c");
    let script = format!(
        "MS=1 {} brief {} >/dev/null; touch done; exec sleep 30",
        workload.path.display(),
        200 / lab::slowness()
    );
    let recorder = lab::Recorder::start(record.arg(script))?;
    crate::support::until("the processes to end", || desk.path("done").exists())?;
    if let Some(bpftool) = lab::on_path("bpftool") {
        let table = lab::output(Command::new(bpftool).args(["map", "dump", "name", "cl_targets"]))?;
        assert!((1..=2).contains(&table.matches("\"key\"").count()), "{table}");
    }
    recorder.stop()?;
    assert_eq!(desk.report("b.clens")?["losses"], serde_json::json!([]));
    Ok(())
}

fn a_process_outlives_its_parent_and_its_main_thread(desk: &Desk) -> Result<()> {
    let workload = Workload::build("hazards")?;
    for kind in ["orphan", "headless"] {
        let stacks = profile(desk, &workload, "", kind, 400 * lab::slowness())?;
        assert!(stacks.weight("planted_spin") > 3e8 * f64::from(lab::slowness()), "{kind}: {stacks:?}");
    }
    Ok(())
}

fn a_swapped_library_never_takes_anothers_names(desk: &Desk) -> Result<()> {
    let [a, b] = ["a", "b"].map(|name| Workload::build_with("plugin", &[&format!("-DWORK=work_{name}")]));
    let (a, b, last) = (a?, b?, Workload::build_with("hazards", &["-DSPIN=after_exec"])?);
    let args = format!("swap {} {} {}", a.path.display(), b.path.display(), last.path.display());
    let stacks = profile(desk, &Workload::build("hazards")?, "", &args, 700)?;
    let shares = ["work_a", "work_b", "after_exec"].map(|name| stacks.share(name));
    assert!(shares.iter().all(|share| (0.25..0.38).contains(share)), "{shares:?}");
    Ok(())
}

fn every_linker_and_kind_of_executable_is_translated(desk: &Desk) -> Result<()> {
    for flags in [["-fuse-ld=bfd", "-no-pie"], ["-fuse-ld=lld", "-pie"], ["-fuse-ld=lld", "-no-pie"]] {
        let markers = "--budget off --request-start planted_spin --request-end planted_spin";
        let stacks = profile(desk, &Workload::build_with("hazards", &flags)?, markers, "large", 300)?;
        assert!(stacks.share_under(&["main", "large_frame", "planted_spin"]) > 0.8, "{flags:?}: {stacks:?}");
        assert!(counts(&desk.report("a.clens")?)[0].1 > 10);
    }
    Ok(())
}

fn stripped_code_does_not_take_its_neighbours_name(desk: &Desk) -> Result<()> {
    let stacks = profile(desk, &Workload::build_with("hazards", &["-s", "-rdynamic"])?, "", "hidden", 300)?;
    assert!(
        stacks.weight_where(|stack| stack.last().is_some_and(|leaf| leaf.starts_with("hazards+0x")))
            > 0.8 * stacks.weight(""),
        "{stacks:?}"
    );
    Ok(())
}

fn large_frames_and_callbacks_are_crossed(desk: &Desk) -> Result<()> {
    let workload = Workload::build("hazards")?;
    for (kind, parts) in
        [("large", ["main", "large_frame", "planted_spin"]), ("sort", ["main", "qsort", "compare_slowly"])]
    {
        let stacks = profile(desk, &workload, "", kind, 400 * lab::slowness())?;
        assert!(stacks.share_under(&parts) > 0.85, "{stacks:?}");
    }
    Ok(())
}

fn thousands_of_paths_never_swap_leaves(desk: &Desk) -> Result<()> {
    let stacks = profile(desk, &Workload::build("hazards")?, "", "paths", 2000)?;
    let whole = stacks.0.iter().map(|line| &line.0).filter(|stack| stack.contains(&"main".into()));
    let leaves: Vec<_> =
        whole.filter(|stack| stack.last().is_some_and(|leaf| leaf.ends_with("_leaf"))).collect();
    for stack in &leaves {
        let lefts = stack.iter().filter(|frame| *frame == "turn_left").count();
        assert_eq!(stack[stack.len() - 1], ["even_leaf", "odd_leaf"][lefts % 2], "{stack:?}");
    }
    assert!(leaves.len() > 1000, "{}", leaves.len());
    Ok(())
}

/// The workload takes 370,000 faults, which are ten periods. A CPU's sampler counts every process's faults towards
/// its period, so a neighbour that faults would move samples into the workload and out of it.
fn two_events_keep_their_own_weights(desk: &Desk) -> Result<()> {
    let workload = Workload::build("marked")?;
    let mut record = desk.command(&format!(
        "record --budget off -e page-faults -c 37000 -o a.clens -- {}",
        workload.path.display()
    ));
    lab::output(record.env("REQUESTS", "10000"))?;
    let faults = desk.folded("a.clens -e page-faults")?.weight("");
    assert!(
        (296_000.0..=370_000.0).contains(&faults) && desk.folded("a.clens")?.weight("") > 100.0 * faults,
        "{faults}"
    );
    Ok(())
}

fn lua_frames_survive_each_state_of_the_vm(desk: &Desk) -> Result<()> {
    // In an emulator, the share of the samples whose Lua stack can't be read varies widely over one second.
    let seconds = if lab::is_emulated() { 8 } else { 1 };
    for (flag, state) in
        [("-joff", "helper"), ("-jon", "comparator"), ("-jon", "collector"), ("-jon", "flush")]
    {
        let mut luajit = Command::new("luajit");
        let target = Running::start(
            luajit.arg(flag).arg(lab::repository().join("tests/workloads/states.lua")).arg(state),
            Cpus::Last,
            libc::SIGKILL,
        )?;
        desk.run(&format!("record -F 999 -d {seconds}s --force -o a.clens -p {}", target.pid()))?;
        let share = desk.folded("a.clens")?.share_under(&["main (states.lua:0)", "(states.lua:"]);
        eprint!("({state} {share:.3}) ");
        assert!(share > 0.9, "{state}");
    }
    Ok(())
}
