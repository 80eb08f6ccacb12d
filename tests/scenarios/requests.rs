//! Request accounting on real proxies, against the client's counts and planted page faults.

use crate::support::{Desk, number, route};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, Workload};
use std::collections::BTreeSet;
use std::process::Command;

crate::scenarios! {
    both_proxies_answer_alike: [Pingora],
    nginx_counts_equal_the_clients: [Root, Nginx],
    pingora_counts_equal_the_clients: [Root, Pingora],
    any_pingora_service_is_counted: [Root, Pingora],
    nginx_is_charged_its_own_faults: [Root, Nginx],
    pingora_is_charged_its_own_faults: [Root, Pingora],
    closed_connections_are_counted: [Root, Pingora],
    workers_born_later_are_followed: [Root, Nginx],
    probes_detach_and_attach_again: [Root, Nginx],
    a_command_is_counted_from_its_first_request: [Root],
    nothing_stays_loaded_after_kill_9: [Root, Nginx, Bpftool],
}

const MIXED: &[(&str, u32)] = &[("/ping", 8), ("/api", 8), ("/static", 8), ("/slow", 16)];

fn both_proxies_answer_alike(_: &Desk) -> Result<()> {
    let proxies = [Server::start(Kind::Fl1, 1, Cpus::Any)?, Server::start(Kind::Fl2, 1, Cpus::Any)?];
    let mut scores = BTreeSet::new();
    for host in ["zone0.example", "zone1999.example", "stranger.example"] {
        for path in
            ["/ping", "/faults", "/split", "/static/a", "/slow", "/api/v1/item7?k=1", "/api/v1/item1234"]
        {
            let [fl1, fl2] = proxies.each_ref().map(|proxy| lab::get(proxy.address, host, path));
            let seen = [fl1?, fl2?].map(|response| {
                let names = ["content-type", "content-length", "x-zone", "x-score", "x-origin-secret"];
                (response.status, names.map(|name| response.headers.get(name).cloned()), response.body)
            });
            assert_eq!(seen[0], seen[1], "{host}{path}");
            assert_eq!(seen[0].1[4], None);
            scores.extend(seen[0].1[3].clone());
        }
    }
    assert!(scores.len() > 2, "{scores:?}");
    Ok(())
}

fn counts_equal_the_clients(desk: &Desk, kind: Kind, proxy: &str) -> Result<()> {
    let emulated = lab::is_emulated();
    let server = Server::start(kind, 2, Cpus::Any)?;
    let recorder = desk.start(&format!("record --budget off -p {} -o a.clens", server.pid()))?;
    let client = Load::run(&server, MIXED, if emulated { 15 } else { 3 })?;
    recorder.stop()?;
    let report = desk.report("a.clens")?;
    assert_eq!((report["proxy"].as_str(), report["damage"].as_str()), (Some(proxy), None));
    assert_eq!(report["routes"].as_array().map(Vec::len), Some(MIXED.len()), "{}", report["routes"]);
    for &(name, in_flight) in MIXED {
        let extra = number(&route(&report, name)?["requests"]) - client[name] as f64;
        assert!(
            client[name] > if emulated { in_flight.into() } else { 100 }
                && (0.0..=in_flight.into()).contains(&extra),
            "{name}: {extra} over {client:?}"
        );
    }
    let slow = route(&report, "/slow")?;
    assert!(
        number(&slow["wall_ns"]["p50"]) > 10.0 * number(&slow["cpu_ns"]["p50"]),
        "waits are charged: {slow}"
    );
    let cpu = &report["cpu"];
    assert!((0.0..number(&cpu["target_ns"])).contains(&number(&cpu["unattributed_ns"])), "{cpu}");
    Ok(())
}

fn nginx_counts_equal_the_clients(desk: &Desk) -> Result<()> {
    counts_equal_the_clients(desk, Kind::Fl1, "nginx")
}

fn pingora_counts_equal_the_clients(desk: &Desk) -> Result<()> {
    counts_equal_the_clients(desk, Kind::Fl2, "pingora")
}

fn any_pingora_service_is_counted(desk: &Desk) -> Result<()> {
    counts_equal_the_clients(desk, Kind::Plain, "pingora")
}

fn charged_its_own_faults(desk: &Desk, kind: Kind) -> Result<()> {
    let (server, traffic) = (Server::start(kind, 2, Cpus::Any)?, [("/faults", 8), ("/ping", 8)]);
    if kind == Kind::Fl1 {
        Load::warm_up(&server, 2)?;
    }
    let _load = Load::start(&server, &traffic, 120)?;
    desk.run(&format!("record --budget off --count page-faults -d 3s -p {} -o a.clens", server.pid()))?;
    let report = desk.report("a.clens")?;
    assert_eq!(route(&report, "/faults")?["counters"]["page-faults"]["p50"], 37.0);
    assert_eq!(route(&report, "/ping")?["counters"]["page-faults"]["p50"], 0.0);
    Ok(())
}

fn nginx_is_charged_its_own_faults(desk: &Desk) -> Result<()> {
    charged_its_own_faults(desk, Kind::Fl1)
}

fn pingora_is_charged_its_own_faults(desk: &Desk) -> Result<()> {
    charged_its_own_faults(desk, Kind::Fl2)
}

fn closed_connections_are_counted(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 2, Cpus::Any)?;
        let recorder = desk
            .start(&format!("record --budget off --max-routes 2 --force -p {} -o a.clens", server.pid()))?;
        for path in ["/api/v1/x?key=secret", "/ping?key=secret", "/third", "/fourth"].repeat(10) {
            lab::get(server.address, "zone1.example", path)?;
        }
        std::thread::sleep(std::time::Duration::from_millis(300));
        recorder.stop()?;
        let report = desk.report("a.clens")?;
        for (name, requests) in [("/api", 10), ("/ping", 10), ("(other)", 20)] {
            assert_eq!(route(&report, name)?["requests"], requests, "{kind:?} {name}");
        }
        assert!(!report.to_string().contains("secret"));
    }
    Ok(())
}

fn workers_born_later_are_followed(desk: &Desk) -> Result<()> {
    let mut server = Server::start(Kind::Fl1, 2, Cpus::Any)?;
    let (recorder, old) = (
        desk.start(&format!("record --budget off -p {} -o a.clens", server.pid()))?,
        server.process.family(),
    );
    server.process.signal(libc::SIGHUP);
    while server.process.family()[1..].iter().any(|worker| old.contains(worker)) {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    let client = Load::run(&server, &[("/ping", 4)], 1)?["/ping"] as f64;
    recorder.stop()?;
    let counted = number(&route(&desk.report("a.clens")?, "/ping")?["requests"]);
    assert!((client..=client + 4.0).contains(&counted), "{counted} of {client}");
    Ok(())
}

fn probes_detach_and_attach_again(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let mut recorder = desk.start(&format!("record --budget off -p {} -o a.clens", server.pid()))?;
    for (path, next) in [("/before", "probes detached"), ("/during", "probes attached")] {
        lab::get(server.address, "zone1.example", path)?;
        std::thread::sleep(std::time::Duration::from_millis(100));
        recorder.process.signal(libc::SIGUSR1);
        recorder.expect(next)?;
    }
    lab::get(server.address, "zone1.example", "/after")?;
    std::thread::sleep(std::time::Duration::from_millis(100));
    recorder.stop()?;
    let report = desk.report("a.clens")?;
    assert_eq!(
        ["/before", "/during", "/after"].map(|name| route(&report, name).is_ok()),
        [true, false, true]
    );
    assert!(number(&report["measured_share"]) < 1.0);
    Ok(())
}

fn a_command_is_counted_from_its_first_request(desk: &Desk) -> Result<()> {
    let workload = Workload::build("requests")?;
    let mut record = desk.command("record --budget off -o a.clens");
    lab::output(
        record
            .args(Workload::MARKERS)
            .arg("--")
            .arg(&workload.path)
            .args(["arithmetic", "50"])
            .env("REQUESTS", "1234"),
    )?;
    assert_eq!(route(&desk.report("a.clens")?, "request_start")?["requests"], 1234);
    Ok(())
}

fn nothing_stays_loaded_after_kill_9(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let load = Load::start(&server, &[("/ping", 2)], 120)?;
    let mut recorder = desk.start(&format!("record --budget off -p {} -o a.clens", server.pid()))?;
    let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", recorder.process.pid()))?.flatten();
    let text: String = descriptors.filter_map(|entry| std::fs::read_to_string(entry.path()).ok()).collect();
    let ids: BTreeSet<_> =
        text.lines().filter_map(|line| line.strip_prefix("prog_id:")).map(str::trim).collect();
    let bpftool = lab::on_path("bpftool").unwrap_or_default();
    let loaded = || {
        ids.iter()
            .filter(|id| lab::output(Command::new(&bpftool).args(["prog", "show", "id", id])).is_ok())
            .count()
    };
    assert!(loaded() >= 2);
    std::thread::sleep(std::time::Duration::from_millis(2200));
    recorder.process.signal(libc::SIGKILL);
    // The proxy must go on serving after the kill.
    std::thread::sleep(std::time::Duration::from_secs(1));
    load.stop()?;
    // Without `uprobe_multi`, the kernel waits for a grace period as it takes out each probe.
    crate::support::until("the programs to be unloaded", || loaded() == 0)?;
    let report = desk.report("a.clens")?;
    assert!(report["damage"].is_string() && number(&route(&report, "/ping")?["requests"]) > 0.0);
    Ok(())
}
