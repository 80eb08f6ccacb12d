//! Lua frames, against planted answers and LuaJIT's own profiler.

use crate::support::{Desk, Folded, number};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};

crate::scenarios! {
    a_planted_split_shows_compiled_and_interpreted: [Alone, Root, Luajit],
    shares_agree_with_luajits_own_profiler: [Alone, Root, Luajit, LuaProfiler],
    a_coroutine_hangs_under_its_resumer: [Root, Luajit],
    stripped_bytecode_is_named_by_its_callers: [Root, Luajit],
    c_that_a_trace_calls_has_its_caller_from_the_first_sample: [Alone, Root, Luajit],
    vms_that_come_and_go_keep_their_own_names: [Alone, Root, Nginx],
    nginx_samples_carry_their_route_with_and_without_probes: [Alone, Root, Nginx],
    a_page_fault_graph_names_the_lua_function: [Root, Nginx],
}

fn script() -> std::path::PathBuf {
    lab::repository().join("tests/workloads/split.lua")
}

fn profile(desk: &Desk, flag: &str, work: &str, seconds: u32) -> Result<Folded> {
    let mut luajit = std::process::Command::new("luajit");
    luajit.current_dir(desk.path("")).arg(flag).arg(script()).args([work, "go"]);
    desk.write("go", "")?;
    let mut target = lab::Running::start(&mut luajit, Cpus::Last, libc::SIGKILL)?;
    desk.run(&format!("record -F 1499 -d {seconds}s --force -o a.clens -p {}", target.pid()))?;
    std::fs::remove_file(desk.path("go"))?;
    target.wait(std::time::Duration::from_secs(30))?;
    desk.folded("a.clens")
}

fn a_planted_split_shows_compiled_and_interpreted(desk: &Desk) -> Result<()> {
    for flag in ["-jon", "-joff"] {
        let stacks = profile(desk, flag, "split", 3)?;
        assert!((stacks.split() - 0.75).abs() < 0.03, "{flag}: {}", stacks.split());
        assert!(
            stacks.share_under(&[
                "lua_pcall",
                "main (split.lua:0)",
                "split (split.lua:",
                "three_parts (split.lua:3)"
            ]) > 0.65,
            "{stacks:?}"
        );
    }
    Ok(())
}

fn shares_agree_with_luajits_own_profiler(desk: &Desk) -> Result<()> {
    // Both watch the same run, because its profiler changes the code that LuaJIT compiles.
    // It may get only 250 samples a second, so the run is long enough to put five points at four standard
    // errors.
    let ours = profile(desk, "-jp=fi1m0,theirs.txt", "mixed", 8)?;
    let innermost = |stack: &[String], name: &str| {
        stack.iter().rfind(|frame| frame.contains(".lua:")).is_some_and(|frame| frame.starts_with(name))
    };
    // One line for each function, such as `46%  three_parts`.
    let theirs = desk.read("theirs.txt")?;
    for name in ["three_parts", "one_part", "make_garbage"] {
        let percent = theirs
            .lines()
            .find_map(|line| line.trim().strip_suffix(name)?.trim().strip_suffix('%')?.parse::<f64>().ok());
        let found = 100.0 * ours.weight_where(|stack| innermost(stack, name)) / ours.weight("");
        eprint!("({name} {found:.1} against {percent:?}) ");
        assert!(percent.is_some_and(|percent| (percent - found).abs() <= 5.0), "{theirs}");
    }
    assert!(ours.share_under(&["sort_numbers", "sort (builtin)", "compare (split.lua:"]) > 0.0, "{ours:?}");
    assert!(number(&desk.report("a.clens")?["lua"]["gc"]) > 0.0);
    Ok(())
}

fn stripped_bytecode_is_named_by_its_callers(desk: &Desk) -> Result<()> {
    let script = r#"
        local source = "return { weigh = function() local sum = 0 for i = 1, 1e5 do sum = sum + i end end }"
        local shipped = loadstring(string.dump(loadstring(source), true), "=shipped")()
        while true do shipped.weigh() end"#;
    desk.write("caller.lua", script)?;
    let mut luajit = std::process::Command::new("luajit");
    let target =
        lab::Running::start(luajit.arg("-joff").arg(desk.path("caller.lua")), Cpus::Last, libc::SIGKILL)?;
    desk.run(&format!("record -F 499 -d 500ms -o a.clens -p {}", target.pid()))?;
    let stacks = desk.folded("a.clens")?;
    assert!(stacks.share_under(&["main (caller.lua:0)", "weigh (shipped"]) > 0.9, "{stacks:?}");
    Ok(())
}

/// Nearly all the time is deep in C, which has replaced the register that leads to the VM. The last arguments go on
/// the stack, and so make the trace's frame larger.
fn c_that_a_trace_calls_has_its_caller_from_the_first_sample(desk: &Desk) -> Result<()> {
    let script = r#"
        local ffi = require("ffi")
        ffi.cdef("int snprintf(char *, size_t, const char *, double, int, int, int, int, int, int);")
        local text = ffi.new("char[9000]")
        local function format() for i = 1, 1e9 do ffi.C.snprintf(text, 9000, "%.8000f", 1e-300, i, i, i, i, i, i) end end
        format()"#;
    desk.write("caller.lua", script)?;
    let mut luajit = std::process::Command::new("luajit");
    let target = lab::Running::start(luajit.arg(desk.path("caller.lua")), Cpus::Last, libc::SIGKILL)?;
    desk.run(&format!("record -F 199 -d 500ms -o a.clens -p {}", target.pid()))?;
    let stacks = desk.folded("a.clens")?;
    assert!(stacks.share_under(&["main (caller.lua:0)", "format (caller.lua"]) > 0.95, "{stacks:?}");
    Ok(())
}

/// With `lua_code_cache off` each request gets a VM of its own, which often has the last one's addresses.
fn vms_that_come_and_go_keep_their_own_names(desk: &Desk) -> Result<()> {
    let mut server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    // An emulator must translate each new VM's compiled code, so there the loop needs longer to outweigh that.
    let rounds = 1_000_000 * lab::slowness();
    let mut locations = String::new();
    for name in ["east", "west"] {
        let file = server.dir().join(format!("{name}.lua"));
        let source = format!(
            "local function go_{name}() local x = 1 for i = 1, {rounds} do x = x * i % 8191 + 1 end return x end
            ngx.say(go_{name}())"
        );
        std::fs::write(&file, source)?;
        locations += &format!("location /{name} {{ content_by_lua_file {}; }}", file.display());
    }
    let listen = server.address;
    server.reload(|_| format!("lua_code_cache off; server {{ listen {listen} reuseport; {locations} }}"))?;
    let _load = Load::start(&server, &[("/east", 1), ("/west", 1)], 120)?;
    let seconds = 2 * lab::slowness();
    desk.run(&format!("record --budget off -F 499 -d {seconds}s -o a.clens -p {}", server.pid()))?;
    for (name, other) in [("east", "west"), ("west", "east")] {
        let stacks = desk.folded(&format!("a.clens --route /{name}"))?;
        let own_frames = [format!("main ({name}.lua:0)"), format!("go_{name} ({name}.lua:1)")];
        assert!(stacks.share_under(&[&own_frames[0], &own_frames[1]]) > 0.5, "{stacks:?}");
        assert_eq!(stacks.weight(other), 0.0, "{stacks:?}");
    }
    Ok(())
}

fn a_coroutine_hangs_under_its_resumer(desk: &Desk) -> Result<()> {
    let stacks = profile(desk, "-jon", "coroutine", 3)?;
    assert!(
        stacks.share_under(&[
            "main (split.lua:0)",
            "coroutine (split.lua:",
            "? (split.lua:",
            "pcall",
            "one_part (split.lua:"
        ]) > 0.9,
        "{stacks:?}"
    );
    Ok(())
}

fn nginx_samples_carry_their_route_with_and_without_probes(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/split", 2), ("/api", 4), ("/ping", 4)], 120)?;
    let mut recorder =
        desk.start(&format!("record --budget off -F 999 -d 5s -p {} -o a.clens", server.pid()))?;
    std::thread::sleep(std::time::Duration::from_secs(2));
    recorder.toggle_probes()?;
    recorder.finish()?;
    for period in ["--to 2s", "--from 3s"] {
        let all = desk.folded(&format!("a.clens {period}"))?;
        for (route, function) in
            [("/split", "three_parts"), ("/split", "one_part"), ("/api", "score_request")]
        {
            let share = desk.folded(&format!("a.clens {period} --route {route}"))?.weight(function)
                / all.weight(function);
            assert!(share >= 0.95, "{period} {function}: {share}");
        }
        assert_eq!(desk.folded(&format!("a.clens {period} --route /api"))?.weight("three_parts"), 0.0);
    }
    Ok(())
}

fn a_page_fault_graph_names_the_lua_function(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/faults", 1), ("/ping", 1)], 120)?;
    desk.run(&format!("record --budget off -e page-faults -d 2s -p {} -o a.clens", server.pid()))?;
    let faults = desk.folded("a.clens -e page-faults --route /faults --from 1s")?;
    assert!(
        faults.share_under(&["fault_around_a_wait (planted.lua:", "touch (planted.lua:"]) > 0.9,
        "{faults:?}"
    );
    Ok(())
}
