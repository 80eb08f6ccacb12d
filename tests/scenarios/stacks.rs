//! Whole native stacks with no frame pointers, checked against the frames that must be at their roots.

use crate::support::{Desk, Folded, number};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, Workload};
use std::process::Command;

crate::scenarios! {
    the_programs_use_under_half_of_the_verifiers_limit: [Root],
    c_shows_a_planted_split: [Alone, Root],
    three_hundred_frames_are_whole_and_a_thousand_are_marked: [Root],
    signals_the_vdso_the_kernel_and_threads_are_crossed: [Alone, Root],
    a_library_loaded_later_is_unwound: [Alone, Root],
    stripped_code_is_an_offset_until_its_debug_file_is_given: [Root, Binutils],
    nginx_stacks_are_whole_with_the_compiler_on: [Root, Nginx],
    nginx_stacks_are_whole_with_the_compiler_off: [Root, Nginx],
    pingora_stacks_are_whole: [Root, Pingora],
    async_rust_shows_a_planted_split_on_its_route: [Alone, Root, Pingora, Speed],
}

const MIXED: &[(&str, u32)] = &[("/ping", 4), ("/api", 4), ("/static", 4), ("/slow", 8), ("/split", 1)];

fn profile(desk: &Desk, workload: &Workload, args: &[&str], flags: &str) -> Result<Folded> {
    let target = workload.start(args)?;
    desk.run(&format!("record -F 999 {flags} -p {} --force -o a.clens", target.pid()))?;
    desk.folded("a.clens")
}

fn assert_mostly(stacks: &Folded, parts: &[&str], least: f64) {
    let strays: Vec<_> = stacks
        .0
        .iter()
        .filter(|line| Folded(vec![(*line).clone()]).share_under(parts) == 0.0)
        .take(4)
        .collect();
    assert!(
        stacks.share_under(parts) >= least,
        "{:.3} under {parts:?}; others: {strays:?}",
        stacks.share_under(parts)
    );
}

fn the_programs_use_under_half_of_the_verifiers_limit(desk: &Desk) -> Result<()> {
    let most = number(&desk.json("doctor --json")?["verified_instructions"]);
    eprint!("({most} instructions) ");
    assert!(most <= 500_000.0);
    Ok(())
}

fn c_shows_a_planted_split(desk: &Desk) -> Result<()> {
    let stacks = profile(desk, &Workload::build("stacks")?, &["split"], "-d 3s")?;
    assert_mostly(&stacks, &["_start", "__libc_start_main", "main"], 0.99);
    assert_mostly(&stacks, &["spin", "inlined_mix"], 0.1);
    assert!((stacks.split() - 0.75).abs() < 0.03, "{}", stacks.split());
    Ok(())
}

fn three_hundred_frames_are_whole_and_a_thousand_are_marked(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    let whole = [&["_start", "main"][..], &["descend"; 300], &["spin"]].concat();
    assert_mostly(&profile(desk, &workload, &["deep", "300"], "-d 300ms")?, &whole, 0.9);
    assert_mostly(&profile(desk, &workload, &["deep", "1000"], "-d 300ms")?, &["[cut: too-deep]"], 0.9);
    assert_eq!(desk.report("a.clens")?["stacks"]["cut"][0]["name"], "too-deep");
    Ok(())
}

fn signals_the_vdso_the_kernel_and_threads_are_crossed(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    for (kind, parts) in [
        ("signal", &["_start", "main", "wait_for_signal", "on_signal", "spin"][..]),
        ("clock", &["_start", "main", "read_clock"]),
        ("syscall", &["_start", "main", "call_kernel"]),
        ("thread", &["second_thread", "spin"]),
    ] {
        let stacks = profile(desk, &workload, &[kind], "-d 300ms")?;
        assert_mostly(&stacks, parts, 0.9);
        assert!(stacks.share("[cut") < 0.01, "{kind}: {stacks:?}");
        assert!(
            kind != "syscall"
                || stacks.share_under(&["getppid", "sys"]) + stacks.share_under(&["getppid", "el0"]) > 0.0,
            "{stacks:?}"
        );
    }
    Ok(())
}

fn a_library_loaded_later_is_unwound(desk: &Desk) -> Result<()> {
    let (workload, plugin) = (Workload::build("stacks")?, Workload::build("plugin")?);
    let mut record = desk.command("record -F 999 -d 2s -o a.clens --");
    lab::output(record.arg(&workload.path).arg("plugin").arg(&plugin.path))?;
    assert_mostly(
        &desk.folded("a.clens --from 1.5s")?,
        &["_start", "main", "use_plugin", "plugin_work"],
        0.95,
    );
    Ok(())
}

fn stripped_code_is_an_offset_until_its_debug_file_is_given(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    let script = "id=$(readelf -n $0 | sed -n 's/.*Build ID: \\(..\\)/\\1\\//p'); mkdir -p debug/.build-id/${id%/*}; \
                  objcopy --only-keep-debug $0 debug/.build-id/$id.debug; objcopy --strip-all $0";
    lab::output(Command::new("sh").args(["-ec", script]).arg(&workload.path).current_dir(desk.path("")))?;
    assert_mostly(
        &profile(desk, &workload, &["split"], "-d 300ms")?,
        &["stacks+0x", "__libc_start_main", "stacks+0x", "stacks+0x"],
        0.95,
    );
    assert_mostly(
        &profile(desk, &workload, &["split"], "-d 300ms --debug-dir debug")?,
        &["main", "_part", "spin"],
        0.9,
    );
    Ok(())
}

fn proxy_stacks(desk: &Desk, kind: Kind, traffic: &[(&str, u32)]) -> Result<Folded> {
    let server = Server::start(kind, 1, Cpus::Last)?;
    let _load = Load::start(&server, traffic, 120)?;
    desk.run(&format!("record --budget off -F 1999 -d 3s -p {} -o a.clens", server.pid()))?;
    let complete = &desk.report("a.clens")?["stacks"];
    assert!(number(&complete["complete"]) >= 0.99, "{complete}");
    eprint!("({:.4} complete) ", number(&complete["complete"]));
    desk.folded("a.clens")
}

fn nginx_stacks_are_whole(desk: &Desk, kind: Kind) -> Result<serde_json::Value> {
    let stacks = proxy_stacks(desk, kind, MIXED)?;
    assert_mostly(
        &stacks,
        &[
            "__libc_start_main",
            "main",
            "ngx_master_process_cycle",
            "ngx_spawn_process",
            "ngx_process_events_and_timers",
        ],
        0.99,
    );
    let order =
        ["ngx_http_core_access_phase", "access_by_lua", "access (proxy.lua:", "score_request (proxy.lua:"];
    let (in_order, scoring) = (stacks.share_under(&order), stacks.share("score_request"));
    assert!(in_order / scoring > 0.95 && scoring > 0.02, "{in_order} of {scoring}: {stacks:?}");
    Ok(desk.report("a.clens")?["lua"].take())
}

fn nginx_stacks_are_whole_with_the_compiler_on(desk: &Desk) -> Result<()> {
    assert!(number(&nginx_stacks_are_whole(desk, Kind::Fl1)?["trace"]) > 0.1);
    Ok(())
}

fn nginx_stacks_are_whole_with_the_compiler_off(desk: &Desk) -> Result<()> {
    let modes = nginx_stacks_are_whole(desk, Kind::Fl1Interpreted)?;
    assert!(number(&modes["interpreter"]) > 0.1 && modes["trace"].is_null(), "{modes}");
    Ok(())
}

fn pingora_stacks_are_whole(desk: &Desk) -> Result<()> {
    let stacks = proxy_stacks(desk, Kind::Fl2, MIXED)?;
    assert_mostly(&stacks, &["thread_start", "__rust_begin_short_backtrace"], 0.99);
    Ok(())
}

fn async_rust_shows_a_planted_split_on_its_route(desk: &Desk) -> Result<()> {
    let stacks = proxy_stacks(desk, Kind::Fl2, &[("/split", 4), ("/api", 1), ("/ping", 1)])?;
    assert!((stacks.split() - 0.75).abs() < 0.03, "{}", stacks.split());
    assert!(
        desk.folded("a.clens --route /split")?.weight("three_parts") >= 0.95 * stacks.weight("three_parts")
    );
    assert_eq!(stacks.weight_where(|stack| stack.iter().any(|frame| frame.ends_with("{{closure}}"))), 0.0);
    Ok(())
}
