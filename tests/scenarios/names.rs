//! Names and stacks, for each way in which a toolchain stores debug data and unwind rules.

use crate::support::{Desk, Folded, counts, fixture};
use anyhow::{Context, Result};
use lab::{Cpus, Key, Kind, Setup};
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

crate::scenarios! {
    every_form_of_debug_data_gives_the_same_names: [Root, Compiler, Binutils, Dwz],
    a_stripped_recording_is_named_later_as_it_would_have_been: [Root, Compiler, Binutils, Dwz],
    a_server_that_fails_or_lies_names_nothing: [Root, Compiler, Binutils],
    fedoras_compressed_symbol_table_names_a_stripped_program: [Root, Compiler, Binutils],
    stacks_are_whole_in_a_storm_of_handshakes: [Alone, Root, Nginx, H2load, Speed],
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
        assert_named(&desk.folded("a.clens")?, script);
    }
    Ok(())
}

/// Asserts that the loop which is inlined in five functions is named under each.
fn assert_named(stacks: &Folded, case: &str) {
    let callers: BTreeSet<_> = (stacks.0.iter())
        .filter_map(|(stack, _)| match &stack[..] {
            [.., main, caller, leaf] if main == "main" && leaf.contains("inlined_loop") => Some(caller),
            _ => None,
        })
        .collect();
    let has = |part: &str| callers.iter().any(|caller| caller.contains(part));
    assert!(callers.len() == 5 && has("Reader::serve") && has("in_two_parts"), "{case}: {stacks:?}");
}

fn a_stripped_recording_is_named_later_as_it_would_have_been(desk: &Desk) -> Result<()> {
    for script in [
        "$CXX -g -o names; cp names debug/unstripped",
        "$CXX -g -no-pie -o names; objcopy --only-keep-debug names debug/any; strip -o debug/stripped names",
        "$CXX -g -o names; cp names names2; dwz -m debug/common -M /gone names names2; cp names debug",
    ] {
        build(desk, &format!("rm -rf debug; mkdir debug; {script}; strip names"))?;
        desk.run("record -F 999 --force -o a.clens -- ./names")?;
        std::fs::remove_file(desk.path("names"))?;
        let (stripped, named) = (desk.folded("a.clens")?, desk.folded("a.clens --debug-dir debug")?);
        assert_eq!((stripped.weight("Reader::serve"), stripped.weight("")), (0.0, named.weight("")));
        assert_named(&named, script);

        desk.run("symbolize a.clens --debug-dir debug --force -o a.clens")?;
        assert_eq!(desk.folded("a.clens")?.0, named.0);
        assert!(desk.run("report a.clens")?.contains("names.cc:"), "{script}");
    }
    desk.fails("report a.clens --debug-dir a.clens", 2, &["not a folder"])?;
    desk.fails(&format!("symbolize {} -o b.clens", fixture("v1-nginx.clens")), 2, &["no build ids"])
}

/// Starts a server that gives every request the same answer, and returns its URL.
fn serve(answer: Vec<u8>) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://user:hunter2@{}", listener.local_addr()?);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let _ = stream.write_all(&answer);
        }
    });
    Ok(url)
}

fn a_server_that_fails_or_lies_names_nothing(desk: &Desk) -> Result<()> {
    build(desk, "$CXX -g -O1 -o names.other; $CXX -o names; strip names")?;
    desk.run("record -F 999 -o a.clens -- ./names")?;
    let stripped = desk.folded("a.clens")?;
    let other_build =
        [b"HTTP/1.0 200 OK\r\n\r\n".to_vec(), std::fs::read(desk.path("names.other"))?].concat();
    for (url, words) in [
        (serve(other_build)?, "not of the build"),
        (serve(b"HTTP/1.0 503 Busy\r\n\r\n".into())?, "503"),
        (format!("http://{}", lab::free_address()?), "refused"),
    ] {
        let done = desk.command("flamegraph a.clens -o b.folded").env("DEBUGINFOD_URLS", url).output()?;
        let said = String::from_utf8_lossy(&done.stderr);
        assert!(
            done.status.success() && said.matches(words).count() == 1 && !said.contains("hunter2"),
            "{said}"
        );
        assert_eq!(Folded::parse(&desk.read("b.folded")?)?.weight("names+0x"), stripped.weight("names+0x"));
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
