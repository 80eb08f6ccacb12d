//! Probes that are in the wrong place, which a recording must notice for itself.

use crate::support::Desk;
use anyhow::{Result, ensure};
use lab::{Cpus, Kind, Load, Other, Server};

crate::scenarios! {
    a_broken_site_makes_the_report_unreliable: [Alone, Root, Nginx, X86, Speed],
    functions_that_mark_no_request_are_found_out: [Alone, Root, Nginx, H2load, OtherServers, X86],
}

fn assert_unreliable(desk: &Desk, why: &str) -> Result<()> {
    let (report, text) = (desk.report("a.clens")?, desk.run("report a.clens")?);
    let says_so_first = text.starts_with("The figures by route for") && text.contains("unreliable");
    let found = &report["discrepancies"];
    ensure!(
        report["reliable"] == false && found.to_string().contains(why) && says_so_first,
        "{found}\n{text}"
    );
    Ok(())
}

fn a_broken_site_makes_the_report_unreliable(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 8), ("/ping", 8), ("/split", 2)], 120)?;
    let profile = std::fs::read_to_string(lab::repository().join("profiles/proxies/nginx.toml"))?;
    let record = |file: &str, flags: &str| {
        desk.run(&format!(
            "record --uprobes --proxy mine.toml -d 1s --force -o {file} -p {} {flags}",
            server.pid()
        ))
    };
    desk.write("mine.toml", &profile)?;
    record("sound.clens", "--budget off -F 999")?;
    assert_eq!(desk.report("sound.clens")?["reliable"], true);
    // Each function is swapped for one that some requests reach, or none.
    for (function, wrong, flags, why) in [
        ("ngx_http_process_request", "ngx_http_upstream_create", "", "clients sent"),
        ("ngx_http_free_request", "ngx_http_upstream_init", "--budget off", "only a start or only an end"),
        (
            "ngx_http_run_posted_requests",
            "ngx_http_upstream_init",
            "--budget off",
            "every request should reach",
        ),
        ("ngx_http_run_posted_requests", "ngx_http_send_special", "--budget off -F 999", "their stacks show"),
    ] {
        desk.write("mine.toml", profile.replace(&format!("[\"{function}\"]"), &format!("[\"{wrong}\"]")))?;
        record("a.clens", flags)?;
        assert_unreliable(desk, why)?;
    }
    desk.write("policy.toml", "[[rule]]\nmetric = 'cpu_ns'\nmax = '+9000%'\n")?;
    let gate =
        desk.command("compare --baseline sound.clens --candidate a.clens --policy policy.toml").output()?;
    let said = String::from_utf8_lossy(&gate.stdout);
    ensure!(gate.status.code() == Some(3) && said.contains("unreliable"), "{gate:?}");
    Ok(())
}

/// HAProxy has many streams in flight on one thread, so a start and an end on that thread are seldom one request's.
fn functions_that_mark_no_request_are_found_out(desk: &Desk) -> Result<()> {
    let server = Other::Haproxy.start(1, Cpus::Any)?;
    let flags = "--request-start stream_new --request-end stream_free";
    desk.watch(&server.pid(), flags, || Load::run(&server, &[("/slow", 64)], 1).map(drop))?;
    assert_unreliable(desk, "clients sent")
}
