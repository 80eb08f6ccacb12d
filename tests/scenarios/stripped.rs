//! Pingora as it is shipped: with no symbols and no marks, linked with LTO, and in older releases.

use crate::needs::other_build;
use crate::support::{Desk, counts, find, number, route};
use crate::tasks::watch_live;
use crate::traffic::{assert_counts, exact_over_tls_and_http2, exact_under_wrk, secure};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Other, Protocol, Server, Setup};
use std::path::{Path, PathBuf};
use std::process::Command;

crate::scenarios! {
    with_no_symbols_it_is_exact: [Root, Pingora, H2load, Binutils, SocketHooks, Speed],
    with_lto_it_is_exact: [Alone, Root, Pingora, H2load, Binutils, SocketHooks, Lto],
    release_0_6_with_rustls_is_exact: [Alone, Root, Nginx, H2load, Binutils, SocketHooks, OlderPingora],
    release_0_4_with_boringssl_is_exact: [Alone, Root, Nginx, H2load, Binutils, SocketHooks, OlderPingora],
    a_subrequest_is_charged_to_its_parent: [Alone, Root, Pingora, H2load, Binutils, SocketHooks, Speed],
    a_debug_file_gives_the_probes_their_places: [Root, Pingora, H2load, Binutils, SocketHooks, Speed],
    the_default_budget_names_its_routes: [Alone, Root, Pingora, H2load, Binutils, SocketHooks, Speed],
    a_public_proxy_has_counts_and_a_miss_curve: [Alone, Root, Nginx, H2load, SocketHooks, Watchpoints, PublicPingora],
}

fn lab_program() -> Result<PathBuf> {
    Kind::Fl2.program().context("no fl2")
}

/// A copy of the program that has lost its symbols and its marks, on four threads.
fn stripped(desk: &Desk, program: &Path) -> Result<Setup> {
    lab::strip(program, &desk.path("proxy"))?;
    Ok(Setup { program: Some(desk.path("proxy")), workers: 4, ..secure(Kind::Fl2) })
}

fn exact_when_plain(desk: &Desk, setup: &Setup) -> Result<()> {
    let report = exact_under_wrk(desk, &setup.start()?, "")?;
    assert_eq!([&report["proxy"], &report["accounting"]], ["pingora", "tasks"]);
    assert_eq!(route(&report, "/api")?["errors_5xx"], 0.0);
    assert!(desk.run("report a.clens")?.contains("followed by tokio's tasks"));
    Ok(())
}

fn exact_in_every_protocol(desk: &Desk, program: &Path) -> Result<()> {
    let setup = stripped(desk, program)?;
    exact_when_plain(desk, &setup)?;
    exact_over_tls_and_http2(desk, setup, "", "pingora")
}

fn with_no_symbols_it_is_exact(desk: &Desk) -> Result<()> {
    exact_in_every_protocol(desk, &lab_program()?)
}

fn with_lto_it_is_exact(desk: &Desk) -> Result<()> {
    exact_in_every_protocol(desk, &lab::target_dir().join("lto/fl2"))?;
    subrequests_go_to_their_parents(desk, &stripped(desk, &lab::target_dir().join("lto/fl2"))?.start()?)
}

/// The stale answer is served at once, and the subrequest that fetches it again takes the faults.
fn revalidation_is_charged_to_its_route(desk: &Desk, setup: Setup) -> Result<()> {
    let server = setup.start()?;
    let ask = |_| {
        lab::get(server.address, "zone1.example", "/background-sub")?;
        std::thread::sleep(std::time::Duration::from_millis(50));
        anyhow::Ok(())
    };
    (0..20).try_for_each(ask)?;
    let report = desk.watch(&server.pid(), "", || (0..20).try_for_each(ask))?;
    assert_eq!(counts(&report), [("/background-sub", 20)]);
    let faults = number(&route(&report, "/background-sub")?["counters"]["page-faults"]["mean"]);
    ensure!((37.0..50.0).contains(&faults), "{faults}");
    Ok(())
}

fn release_0_6_with_rustls_is_exact(desk: &Desk) -> Result<()> {
    let program = other_build("older/release/pingora-with-rustls");
    exact_in_every_protocol(desk, &program)?;
    revalidation_is_charged_to_its_route(desk, stripped(desk, &program)?)
}

fn release_0_4_with_boringssl_is_exact(desk: &Desk) -> Result<()> {
    let program = other_build("older/release/pingora-with-boringssl");
    exact_in_every_protocol(desk, &program)?;
    // Its symbols must not mislead: here a subrequest is parsed as a request is.
    revalidation_is_charged_to_its_route(desk, Setup { program: Some(program), ..secure(Kind::Fl2) })
}

/// One parent waits for its subrequest. The other has ended by then, so the faults show only in its mean.
fn subrequests_go_to_their_parents(desk: &Desk, server: &Server) -> Result<()> {
    let load = || {
        for _ in 0..100 {
            for path in ["/sub", "/background-sub", "/ping"] {
                lab::get(server.address, "zone1.example", path)?;
            }
        }
        Ok(())
    };
    load()?;
    let report = watch_live(desk, server, Protocol::Http1, load)?;
    assert_eq!(counts(&report), [("/background-sub", 100), ("/ping", 100), ("/sub", 100)]);
    let faults =
        |name, figure| route(&report, name).map(|found| number(&found["counters"]["page-faults"][figure]));
    let found = [faults("/sub", "p50")?, faults("/background-sub", "mean")?, faults("/ping", "mean")?];
    // The subrequest's session and its connection take a few pages that are new.
    let is_right = found[0] == 37.0 && (37.0..40.0).contains(&found[1]) && found[2] < 3.0;
    ensure!(is_right, "{found:?} by {}", report["accounting"]);
    Ok(())
}

fn a_subrequest_is_charged_to_its_parent(desk: &Desk) -> Result<()> {
    subrequests_go_to_their_parents(desk, &stripped(desk, &lab_program()?)?.start()?)?;
    subrequests_go_to_their_parents(desk, &secure(Kind::Fl2).start()?)
}

fn a_debug_file_gives_the_probes_their_places(desk: &Desk) -> Result<()> {
    let setup = stripped(desk, &lab_program()?)?;
    let objcopy =
        |arguments: &[&str]| lab::output(Command::new("objcopy").current_dir(desk.path("")).args(arguments));
    objcopy(&["--only-keep-debug", &lab_program()?.to_string_lossy(), "proxy.debug"])?;
    objcopy(&["--add-gnu-debuglink", "proxy.debug", "proxy"])?;
    let report = exact_under_wrk(desk, &setup.start()?, "--uprobes")?;
    assert_eq!([&report["proxy"], &report["accounting"]], ["pingora", "uprobes"]);
    Ok(())
}

fn the_default_budget_names_its_routes(desk: &Desk) -> Result<()> {
    let server = stripped(desk, &lab_program()?)?.start()?;
    let doctor = desk.json(&format!("doctor --json -p {}", server.pid()))?;
    assert!(
        find(&doctor["checks"], "name", "target's requests")?["detail"].to_string().contains("no symbols")
    );
    for protocol in [Protocol::Http1OverTls, Protocol::Http2] {
        let _load = Load::over(protocol, &server, &[("/split", 2), ("/ping", 2)], 60)?;
        desk.run(&format!("record -d 2s --force -o a.clens -p {}", server.pid()))?;
        let report = desk.report("a.clens")?;
        let cpu_ns = |name| route(&report, name).map(|found| number(&found["cpu_ns"]["p50"]));
        assert!(cpu_ns("/split")? > 4.0 * cpu_ns("/ping")?, "{protocol:?}: {}", report["routes"]);
        assert_eq!(report["reliable"], true, "{}", report["discrepancies"]);
    }
    Ok(())
}

fn a_public_proxy_has_counts_and_a_miss_curve(desk: &Desk) -> Result<()> {
    let (server, routes) = (Other::Aralez.start(2, Cpus::Any)?, [("/api", 8), ("/static", 8)]);
    for protocol in [Protocol::Http1, Protocol::Http1OverTls, Protocol::Http2] {
        let mut client = lab::Totals::new();
        let load = || Load::over(protocol, &server, &routes, 3)?.finish().map(|all| client = all);
        let report = desk.watch(&server.pid(), "", load)?;
        assert_eq!([&report["proxy"], &report["accounting"]], ["pingora", "tasks"]);
        assert_counts(&report, &routes, &client).with_context(|| format!("{protocol:?}"))?;
    }
    let _load = Load::start(&server, &routes, 120)?;
    desk.run(&format!("sensitivity --method watch -d 60s -o b.clens -p {}", server.pid()))?;
    let found = desk.report("b.clens")?["sensitivity"].take();
    let curve = found["curve"].as_array().context("no curve")?;
    assert!(
        found["status"] == "measured" && number(&curve[0]["misses_per_request"]["value"]) > 0.0,
        "{found}"
    );
    Ok(())
}
