//! Names and stacks, for each way in which a toolchain stores debug data and unwind rules.

use crate::support::{Desk, counts};
use anyhow::Result;
use std::collections::BTreeSet;
use std::process::Command;

crate::scenarios! {
    every_form_of_debug_data_gives_the_same_names: [Root, Compiler, Binutils],
    a_cpp_method_can_start_a_request: [Root, Compiler],
}

/// Runs a script that builds `./names`, with `$CXX` as the compiler and its source.
fn build(desk: &Desk, script: &str) -> Result<()> {
    let compile =
        format!("g++ -O2 -Wall -Werror {}", lab::repository().join("tests/workloads/names.cc").display());
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("rm -f names*; {script}")]).env("CXX", compile).current_dir(desk.path(""));
    lab::output(&mut shell).map(drop)
}

fn every_form_of_debug_data_gives_the_same_names(desk: &Desk) -> Result<()> {
    let separate = "objcopy --only-keep-debug names names.debug; objcopy --strip-all --add-gnu-debuglink=names.debug names";
    for script in [
        "$CXX -g -o names",
        "$CXX -g -o names; objcopy --compress-debug-sections=zstd names",
        "$CXX -g -gdwarf-4 -gsplit-dwarf -c; g++ -o names names.o; dwp -e names -o names.dwp",
        "$CXX -g -fno-exceptions -fno-asynchronous-unwind-tables -fno-unwind-tables -o names",
        &format!("$CXX -g -Wl,--build-id=none -o names; {separate}"),
    ] {
        build(desk, script)?;
        desk.run("record -F 999 --force -o a.clens -- ./names")?;
        let stacks = desk.folded("a.clens")?;
        let callers: BTreeSet<_> = (stacks.0.iter())
            .filter_map(|(stack, _)| match &stack[..] {
                [.., main, caller, leaf] if main == "main" && leaf.contains("inlined_loop") => Some(caller),
                _ => None,
            })
            .collect();
        let has = |part: &str| callers.iter().any(|caller| caller.contains(part));
        assert!(callers.len() == 5 && has("Reader::serve") && has("in_two_parts"), "{script}: {stacks:?}");
    }
    Ok(())
}

fn a_cpp_method_can_start_a_request(desk: &Desk) -> Result<()> {
    build(desk, "$CXX -o names")?;
    for (start, end) in [("Session::open", "Session::close"), ("Session::open(int)", "Session::close(int)")] {
        desk.run(&format!(
            "record --budget off --request-start {start} --request-end {end} --force -o a.clens -- ./names"
        ))?;
        let report = desk.report("a.clens")?;
        assert!(matches!(counts(&report)[..], [(route, 20..)] if route == start), "{}", report["routes"]);
    }
    Ok(())
}
