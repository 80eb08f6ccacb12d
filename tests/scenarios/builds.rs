//! Proxies that were built in other ways, and programs with USDT marks.

use crate::needs::other_build;
use crate::support::{Desk, assert_faults, counts};
use crate::traffic::{exact_over_tls_and_http2, secure};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Server, Setup, Workload};
use std::process::Command;

crate::scenarios! {
    another_nginx_is_exact: [Alone, Root, Nginx, H2load, OtherBuilds],
    another_luajit_is_exact_and_named: [Alone, Root, Nginx, H2load, OtherBuilds],
    pingora_with_lto_is_exact: [Alone, Root, Pingora, H2load, Lto],
    stripped_pingora_is_exact_by_its_marks: [Root, Pingora, H2load, Binutils],
    marks_in_c_give_routes_and_statuses: [Root, Compiler],
    a_wrong_offset_is_an_error: [Alone, Root, Nginx],
}

fn another_nginx_is_exact(desk: &Desk) -> Result<()> {
    let preload = Workload::build("preload")?;
    let wrapper = vec!["env".into(), format!("LD_PRELOAD={}", preload.path.display())];
    let setup = Setup { program: Some(other_build("conda/sbin/nginx")), wrapper, ..secure(Kind::BareNginx) };
    exact_over_tls_and_http2(desk, setup.clone(), "", "nginx")?;
    let server = setup.start()?;
    let report = desk.watch(&server.pid(), "--by-status --route mine=*.example/ping", || {
        lab::get(server.address, "zone1.example", "/ping").map(drop)
    })?;
    assert_eq!(counts(&report), [("mine 2xx", 1)]);
    Ok(())
}

fn another_luajit_is_exact_and_named(desk: &Desk) -> Result<()> {
    let wrapper =
        vec!["env".into(), format!("LD_PRELOAD={}", other_build("conda/lib/libluajit-5.1.so.2").display())];
    exact_over_tls_and_http2(desk, Setup { wrapper: wrapper.clone(), ..secure(Kind::Fl1) }, "", "nginx")?;
    let server = Setup { wrapper, ..Setup::new(Kind::Fl1, 1, Cpus::Last) }.start()?;
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", server.pid()))?;
    assert!(maps.lines().filter(|line| line.contains("libluajit")).all(|line| line.contains("/builds/")));
    desk.watch(&server.pid(), "-F 1999", || Load::run(&server, &[("/split", 4)], 2).map(drop))?;
    let split = desk.folded("a.clens")?.split();
    assert!((split - 0.75).abs() < 0.04, "{split}");
    Ok(())
}

fn pingora_with_lto_is_exact(desk: &Desk) -> Result<()> {
    exact_over_tls_and_http2(
        desk,
        Setup { program: Some(lab::target_dir().join("lto/fl2")), ..secure(Kind::Fl2) },
        "",
        "usdt",
    )
}

fn stripped_pingora_is_exact_by_its_marks(desk: &Desk) -> Result<()> {
    lab::output(
        Command::new("objcopy")
            .arg("--strip-all")
            .arg(Kind::Fl2.program().context("no fl2")?)
            .arg(desk.path("fl2")),
    )?;
    exact_over_tls_and_http2(desk, Setup { program: Some(desk.path("fl2")), ..secure(Kind::Fl2) }, "", "usdt")
}

fn marks_in_c_give_routes_and_statuses(desk: &Desk) -> Result<()> {
    for level in ["-O0", "-O2"] {
        let workload = Workload::build_with("marked", &[level, "-s"])?;
        let mut record =
            desk.command("record --budget off --count page-faults --by-status --force -o a.clens --");
        lab::output(record.arg(&workload.path).env("REQUESTS", "400"))?;
        let report = desk.report("a.clens")?;
        assert_eq!(
            counts(&report),
            [("/faults 2xx", 300), ("/faults 5xx", 100), ("a job 2xx", 400)],
            "{level}"
        );
        assert_faults(&report, "/faults 2xx", 37.0).and(assert_faults(&report, "a job 2xx", 0.0))?;
    }
    Ok(())
}

fn a_wrong_offset_is_an_error(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 60)?;
    let profile = std::fs::read_to_string(lab::repository().join("profiles/proxies/nginx.toml"))?;
    // The binary's own code refutes the first. Only live requests can refute the second.
    for (source, words) in
        [("arg0-string = 400", "own code puts it at"), ("nginx-variable = 'args'", "offsets are wrong")]
    {
        desk.write("mine.toml", profile.replace("nginx-variable = \"uri\"", source))?;
        desk.fails(&format!("record --proxy mine.toml -p {} -o a.clens", server.pid()), 2, &[words])?;
        assert!(!desk.path("a.clens").exists());
    }
    Ok(())
}
