//! `compare`, on published figures and on the lab.

use crate::support::{Desk, example, find, number, route};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Setup};
use serde_json::Value;
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

crate::scenarios! {
    published_requests_become_requests_per_cpu: [],
    fl1_on_the_9965_is_rejected_for_latency: [],
    a_slow_fabric_clock_is_flagged: [],
    labels_stay_text_in_every_format: [],
    mistakes_are_named: [],
    a_planted_regression_fails_and_is_named: [Alone, Root, Nginx, Speed],
    every_output_says_what_a_verdict_rests_on: [],
    wrks_own_output_fails_a_route_that_gives_errors: [Alone, Nginx],
    a_build_that_gives_errors_or_hangs_fails: [Alone, Root, Nginx],
}

/// The exit status, and the JSON.
pub fn gate(desk: &Desk, line: &str) -> Result<(Option<i32>, Value)> {
    let done = desk.command(&format!("{line} --json")).output()?;
    Ok((
        done.status.code(),
        serde_json::from_slice(&done.stdout)
            .with_context(|| String::from_utf8_lossy(&done.stderr).into_owned())?,
    ))
}

fn published_requests_become_requests_per_cpu(desk: &Desk) -> Result<()> {
    let found =
        desk.json(&format!("compare {} --by config --json", example("smt-and-boost-published.csv")))?;
    let metrics = found["metrics"].as_array().context("no metrics")?;
    let ratio = |side: &str, name: &str| {
        metrics
            .iter()
            .find(|m| m["candidate"] == side && m["name"] == name)
            .map_or(Value::Null, |m| m["ratio"].clone())
    };
    for (side, published) in [("boost", 1.36), ("SMT", 1.80), ("both", 2.36)] {
        let found = ratio(side, "requests_per_cpu");
        assert!(
            (number(&found["value"]) - published).abs() <= 0.01 && found["low"].is_null(),
            "{side}: {found}"
        );
    }
    let per_watt = |side| number(&ratio(side, "requests_per_watt")["value"]);
    assert!(per_watt("SMT") > per_watt("both") && per_watt("both") > per_watt("boost"));
    assert!(found["verdict"].is_null() && metrics.iter().all(|metric| metric["outside"] == true));
    assert!(found["candidates"][0]["warnings"].to_string().contains("times the baseline's utilisation"));
    Ok(())
}

fn fl1_on_the_9965_is_rejected_for_latency(desk: &Desk) -> Result<()> {
    let (status, found) =
        gate(desk, &format!("compare {} --by config --policy fl2-on-gen13", example("gen13-published.csv")))?;
    let fl1 = find(&found["candidates"], "name", "FL1 on 9965")?;
    let (latency, throughput) =
        (find(&fl1["rules"], "band", "high")?, find(&fl1["rules"], "name", "throughput")?);
    assert!(status == Some(1) && fl1["verdict"] == "fail" && latency["verdict"] == "fail", "{fl1}");
    assert!((number(&throughput["ratio"]["value"]) - 1.62).abs() < 1e-9);
    assert_eq!(
        throughput["verdict"], "inconclusive",
        "the policy asks for three runs, and this is one figure"
    );
    assert!(latency["note"].to_string().contains("no interval"));
    assert_eq!(
        find(&found["candidates"], "name", "FL2 on 9965")?["verdict"],
        "inconclusive",
        "its latency is not given"
    );
    Ok(())
}

fn a_slow_fabric_clock_is_flagged(desk: &Desk) -> Result<()> {
    desk.write(
        "a.csv",
        "Vendor;Generation;Fabric MHz;Memory MHz;Requests\nA;Gen X;1467;1467;1\nB;Gen X;1333;1467;0,93\n",
    )?;
    let found = &desk.json("compare a.csv --by vendor --json")?["candidates"][0];
    assert_eq!(find(&found["settings"], "name", "fabric_mhz")?["candidate"][0], "1333");
    assert_eq!(found["departures"].as_array().map(Vec::len), Some(1));
    assert_eq!(find(&found["departures"], "setting", "fabric_mhz")?["hosts"][0], "B");
    let said = |mhz| {
        desk.run(&format!("host --generation genx --setting fabric_mhz={mhz} --setting memory_mhz=1467"))
    };
    assert!(
        said(1333)?.contains("fabric_mhz is 1333, and this generation should have 1467")
            && !said(1467)?.contains("fabric_mhz is")
    );
    Ok(())
}

fn labels_stay_text_in_every_format(desk: &Desk) -> Result<()> {
    const NASTY: &str = "<img src=x>|[a](b) & \"q\" \x1b[2J";
    desk.write(
        "a.csv",
        format!("config,iops\nold,100\nold,101\n\"{0}\",90\n\"{0}\",111\n", NASTY.replace('"', "\"\"")),
    )?;
    desk.write("p.toml", "[[rule]]\nmetric = 'IOPS'\nmin = '-5%'")?;
    let done = desk
        .command("compare a.csv --by config --policy p.toml --html a.html --markdown a.md --junit a.xml")
        .output()?;
    let said = String::from_utf8(done.stdout)?;
    assert!(
        done.status.code() == Some(3)
            && said.contains("more runs a side would settle it")
            && !said.contains('\x1b'),
        "{said}"
    );
    assert!(!desk.read("a.html")?.contains("<img") && desk.read("a.md")?.contains(r"\<img src=x\>\|\[a\]"));
    let xml = desk.read("a.xml")?;
    let tree = roxmltree::Document::parse(&xml)?;
    let suite = tree.descendants().find(|node| node.has_tag_name("testsuite")).context("no suite")?;
    assert!(
        suite.attribute("errors") == Some("1")
            && suite.attribute("name").is_some_and(|name| name.starts_with("<img src=x>|"))
    );
    Ok(())
}

fn every_output_says_what_a_verdict_rests_on(desk: &Desk) -> Result<()> {
    let rows = ["old,gen13,500,100\n", "old,gen13,500,101\n", "new,gen13,700,100\n", "new,gen13,700,101\n"];
    desk.write(
        "a.csv",
        format!("config,generation,power_limit_watts,iops\n{}new,gen13,700,crashed\n", rows.concat()),
    )?;
    desk.write("p.toml", "[[rule]]\nmetric = 'iops'\nmin = '-50%'")?;
    let line = "compare a.csv --by config --policy p.toml --html a.html --markdown a.md --junit a.xml";
    let done = desk.command(line).output()?;
    assert_eq!(done.status.code(), Some(3));
    for text in
        [String::from_utf8(done.stdout)?, desk.read("a.html")?, desk.read("a.md")?, desk.read("a.xml")?]
    {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for words in ["missing from 1 of the candidate", "because it came first", "is 700"] {
            assert!(text.contains(words), "{words}: {text}");
        }
    }
    Ok(())
}

fn wrks_own_output_fails_a_route_that_gives_errors(desk: &Desk) -> Result<()> {
    let server = Setup::new(Kind::Fl1, 1, Cpus::Last).start()?;
    for (file, host) in [("good.txt", "zone1.example"), ("bad.txt", "unknown.example")] {
        let mut wrk = std::process::Command::new("wrk");
        wrk.args(["-t1", "-c2", "-d1s", "--timeout", "30s", "--latency", "-H", &format!("Host: {host}")]);
        desk.write(file, lab::output(wrk.arg(format!("http://{}/api", server.address)))?)?;
    }
    desk.write("p.toml", "[[rule]]\nmetric = 'errors'\nmax = '+10%'")?;
    let (status, found) = gate(desk, "compare --baseline good.txt --candidate bad.txt --policy p.toml")?;
    let (errors, throughput) =
        (find(&found["metrics"], "name", "errors")?, find(&found["metrics"], "name", "throughput")?);
    assert!(
        status == Some(1) && errors["baseline_value"] == 0.0 && errors["candidate_value"] == 100.0,
        "{found}"
    );
    assert!(
        throughput["ratio"]["value"] == 0.0 && number(&throughput["baseline_value"]) > 0.0,
        "{throughput}"
    );
    Ok(())
}

fn mistakes_are_named(desk: &Desk) -> Result<()> {
    let file = crate::support::fixture("v1-nginx.clens");
    desk.write("a.csv", "config,latency\nold,3 ms\nnew,2900\n")?;
    desk.write("p.toml", "[[rule]]\nmetric = 'cpu_ns'\nmaxx = '+5%'")?;
    desk.fails("compare a.csv --by confg", 2, &["line 2", "did you mean `config`"])?;
    desk.fails("compare a.csv --by config --against olt", 2, &["did you mean `old`"])?;
    desk.fails("compare a.csv --by config", 2, &["line 3", "one unit"])?;
    desk.fails("compare a.csv --by config --policy p.toml", 2, &["line 3", "did you mean `max`"])?;
    desk.fails(&format!("compare --baseline {file} --candidate {file}"), 2, &["on both sides"])?;
    desk.fails(&format!("compare --baseline {file} --candidate a.csv"), 2, &["unit"])
}

fn a_build_that_gives_errors_or_hangs_fails(desk: &Desk) -> Result<()> {
    let server = Setup::new(Kind::Fl1, 1, Cpus::Last).start()?;
    // Each run has 40 good requests, and `bad` sends ten more of the same route or of another.
    let record = |build: &str, bad: &dyn Fn() -> Result<Vec<TcpStream>>| -> Result<Value> {
        let (mut report, mut open_connections) = (Value::Null, Vec::new());
        for run in 0..3 {
            report = desk.watch(&server.pid(), "", || {
                (0..40).try_for_each(|_| lab::get(server.address, "zone1.example", "/api").map(drop))?;
                bad().map(|connections| open_connections = connections)
            })?;
            desk.write(&format!("{build}/{run}.clens"), std::fs::read(desk.path("a.clens"))?)?;
        }
        Ok(report)
    };
    let ask = |host: &'static str, path: &'static str| {
        move || (0..10).try_for_each(|_| lab::get(server.address, host, path).map(drop)).map(|()| Vec::new())
    };
    let hang = || {
        let send = |_| {
            let mut stream = TcpStream::connect(server.address)?;
            stream.write_all(b"GET /stuck HTTP/1.1\r\nHost: zone1.example\r\n\r\n").map(|()| stream)
        };
        let connections = (0..10).map(send).collect::<Result<_, _>>()?;
        std::thread::sleep(Duration::from_millis(1200));
        Ok(connections)
    };
    record("good", &ask("zone1.example", "/api"))?;
    let report = record("refusing", &ask("unknown.example", "/api"))?;
    assert_eq!(route(&report, "/api")?["errors_4xx"], 0.2);
    record("failing", &ask("zone1.example", "/broken"))?;
    record("hanging", &hang)?;
    for (build, metric) in [("refusing", "errors_4xx"), ("failing", "errors_5xx"), ("hanging", "unanswered")]
    {
        let (status, found) =
            gate(desk, &format!("compare --baseline good --candidate {build} --policy fl2-on-gen13"))?;
        let (rule, shares) = (
            find(&found["candidates"][0]["rules"], "name", metric)?,
            find(&found["metrics"], "name", metric)?,
        );
        assert!(status == Some(1) && rule["verdict"] == "fail", "{build}: {rule}");
        assert!(
            shares["baseline_value"] == 0.0 && (number(&shares["candidate_value"]) - 0.2).abs() < 1e-9,
            "{shares}"
        );
    }
    Ok(())
}

fn a_planted_regression_fails_and_is_named(desk: &Desk) -> Result<()> {
    let servers =
        [0, 100_000].map(|regression| Setup { regression, ..Setup::new(Kind::Fl1, 1, Cpus::Last) }.start());
    let servers = servers.into_iter().collect::<Result<Vec<_>>>()?;
    let _loads =
        servers.iter().map(|server| Load::start(server, &[("/api", 2)], 120)).collect::<Result<Vec<_>>>()?;
    for pair in 0..3 {
        let record = |(side, server): (&str, &lab::Server)| {
            desk.start(&format!(
                "record --budget off -d 1s --label build={side} -p {} -o {pair}-{side}.clens",
                server.pid()
            ))
        };
        let recorders = ["a", "b"].into_iter().zip(&servers).map(record).collect::<Result<Vec<_>>>()?;
        recorders.into_iter().try_for_each(|recorder| recorder.finish().map(drop))?;
    }
    desk.write("p.toml", "[[rule]]\nmetric = 'cpu_ns'\nmax = '+15%'")?;
    let (status, found) = gate(desk, "compare . --by build --against a --policy p.toml --html a.html")?;
    let cpu = find(&found["metrics"], "name", "cpu_ns")?;
    assert!(status == Some(1) && cpu["route"].is_null() && cpu["basis"] == "paired-runs", "{cpu}");
    let function = &found["candidates"][0]["functions"][0];
    assert!(function["name"].to_string().contains("planted_regression"), "{function}");
    assert!(desk.read("a.html")?.contains("Red grew and blue shrank"));
    assert_eq!(gate(desk, "compare . --by build --against b --policy p.toml")?.0, Some(0));
    assert_eq!(gate(desk, "compare --baseline 0-a.clens --candidate 0-b.clens --policy p.toml")?.0, Some(3));
    Ok(())
}
