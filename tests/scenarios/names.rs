//! Names and stacks, for each way in which a toolchain stores debug data and unwind rules.

use crate::support::{Desk, counts};
use anyhow::{Context, Result};
use lab::{Cpus, Key, Kind, Setup};
use std::collections::BTreeSet;
use std::process::Command;

crate::scenarios! {
    every_form_of_debug_data_gives_the_same_names: [Root, Compiler, Binutils, Dwz],
    fedoras_compressed_symbol_table_names_a_stripped_program: [Root, Compiler, Binutils],
    stacks_are_whole_in_a_storm_of_handshakes: [Root, Nginx, H2load, Speed],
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
    let no_eh_frame = "-fno-exceptions -fno-asynchronous-unwind-tables -fno-unwind-tables";
    for script in [
        "$CXX -g -o names",
        "$CXX -g -o names; objcopy --compress-debug-sections=zstd names",
        "$CXX -g -gdwarf-4 -gsplit-dwarf -c; g++ -o names names.o; dwp -e names -o names.dwp",
        &format!("$CXX -g {no_eh_frame} -o names"),
        &format!("$CXX -g {no_eh_frame} -gz -o names"),
        &format!("$CXX -g {no_eh_frame} -o names; {separate}"),
        &format!("$CXX -g -Wl,--build-id=none -o names; {separate}"),
        &format!("$CXX -g -o names; cp names names2; dwz -m names.common names names2; {separate}"),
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

fn fedoras_compressed_symbol_table_names_a_stripped_program(desk: &Desk) -> Result<()> {
    build(
        desk,
        "$CXX -o names; objcopy --only-keep-debug names names.mini; xz names.mini
        objcopy --strip-all --add-section .gnu_debugdata=names.mini.xz names",
    )?;
    desk.run("record -F 999 -o a.clens -- ./names")?;
    let stacks = desk.folded("a.clens")?;
    assert!(stacks.share_under(&["main", "Reader::serve"]) > 0.05, "{stacks:?}");
    Ok(())
}

/// OpenSSL's big-number arithmetic is hand-written assembly, with unwind rules that no compiler would give.
fn stacks_are_whole_in_a_storm_of_handshakes(desk: &Desk) -> Result<()> {
    for key in [Key::Rsa, Key::Ecdsa] {
        let server = Setup { tls: Some(key), ..Setup::new(Kind::BareNginx, 1, Cpus::Last) }.start()?;
        let recorder = desk.start(&format!("record -F 2999 --force -o a.clens -p {}", server.pid()))?;
        for _ in 0..4 {
            lab::h2load(server.secure.context("no TLS")?, "--h1 -c 250", &["/ping"], 250)?;
        }
        recorder.stop()?;
        let stacks = desk.folded("a.clens")?;
        let whole = 1.0 - stacks.share("[cut:");
        eprint!("({key:?} {whole:.4}) ");
        assert!(
            whole >= 0.99 && stacks.share_under(&["ngx_ssl_handshake", "libssl"]) > 0.5,
            "{}",
            desk.report("a.clens")?["stacks"]
        );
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
