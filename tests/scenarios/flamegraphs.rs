//! Filters, differences, waits and exports.

use crate::support::{Desk, fixture, number};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Server, Workload};
use serde_json::Value;
use std::process::Command;

crate::scenarios! {
    off_cpu_time_shows_a_planted_split: [Alone, Root],
    a_difference_is_per_request: [Alone, Root, Nginx],
    filters_pick_threads_processes_and_times: [Alone, Root],
    pprof_reads_the_export_with_the_same_total: [Go],
    pprof_shows_the_time_the_period_the_build_and_the_lines: [Root, Go, Binutils],
    a_timeline_has_every_sample_and_the_slowest_requests: [Root, Nginx],
    hostile_names_stay_text_in_every_format: [Go, Browser],
}

fn off_cpu_time_shows_a_planted_split(desk: &Desk) -> Result<()> {
    let target = Workload::build("stacks")?.start(&["naps"])?;
    desk.run(&format!("record -e off-cpu -d 2s -p {} -o a.clens", target.pid()))?;
    let waits = desk.folded("a.clens -e off-cpu")?;
    let long = waits.share_under(&["main", "long_nap", "nanosleep"]);
    assert!((long - 0.75).abs() < 0.08 && waits.share("_nap") > 0.95, "{waits:?}");
    Ok(())
}

/// The same route under a quarter of the traffic must not read as four times cheaper.
fn a_difference_is_per_request(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    for (file, connections) in [("old", 4), ("new", 1)] {
        let _load = Load::start(&server, &[("/faults", connections)], 120)?;
        // A sample of every fault would be 50,000 a second, which a slow host can't keep up with.
        let flags = "--budget off -e page-faults -c 10 -d 2s";
        desk.run(&format!("record {flags} -p {} -o {file}.clens", server.pid()))?;
    }
    desk.run("flamegraph new.clens --diff old.clens -e page-faults --route /faults -o a.folded")?;
    let text = desk.read("a.folded")?;
    let column =
        |index| text.lines().filter_map(|line| line.rsplit(' ').nth(index)?.parse::<f64>().ok()).sum::<f64>();
    assert!((column(0) / column(1) - 1.0).abs() < 0.1, "{} against {}", column(0), column(1));

    desk.write("old.txt", "app;kept 10\napp;grew 10\n")?;
    desk.write("new.txt", "app;kept 10\napp;grew;added 20\napp;grew 10\n")?;
    desk.run("import old.txt --force -o old.clens").and(desk.run("import new.txt --force -o new.clens"))?;
    desk.run("flamegraph new.clens --diff old.clens")?;
    let svg = desk.read("flamegraph.svg")?;
    let colour_of = |title: &str| svg.split(title).nth(1)?.split("fill=\"").nth(1)?.split('"').next();
    let colours =
        ["grew [+50%] (30 samples", "kept [-50%] (10 samples", "added [new] (20 samples"].map(colour_of);
    assert_eq!(colours, ["rgb(245,190,190)", "rgb(165,165,245)", "rgb(225,110,255)"].map(Some), "{svg}");
    Ok(())
}

fn filters_pick_threads_processes_and_times(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    let (first, second) = (workload.start(&["split"])?, workload.start(&["thread"])?);
    desk.run(&format!("record -F 499 -d 1s -p {},{} -o a.clens", first.pid(), second.pid()))?;
    let weight = |flags: &str| desk.folded(&format!("a.clens {flags}")).map(|stacks| stacks.weight(""));
    assert_eq!(desk.folded(&format!("a.clens -p {}", second.pid()))?.weight("three_parts"), 0.0);
    assert_eq!(weight(&format!("--thread {}", first.pid()))?, weight(&format!("-p {}", first.pid()))?);
    assert_eq!(weight("--from 0 --to 400ms")? + weight("--from 400ms")?, weight("--thread stacks")?);
    let inverted = desk.folded("a.clens --inverted")?;
    assert!(inverted.share_under(&["spin", "three_parts", "main"]) > 0.1);
    desk.fails("flamegraph a.clens --thread stack -o a.svg", 2, &["did you mean `stacks`"])
}

fn pprof(desk: &Desk, flags: &[&str]) -> Result<String> {
    lab::output(Command::new("go").args(["tool", "pprof"]).args(flags).arg(desk.path("a.pb.gz")))
}

fn pprof_reads_the_export_with_the_same_total(desk: &Desk) -> Result<()> {
    let file = fixture("v1-nginx.clens");
    desk.run(&format!("flamegraph {file} -o a.pb.gz"))?;
    for (focus, filter) in [("-tagfocus=", ""), ("-tagfocus=route=/api", "--route /api")] {
        let top = pprof(desk, &["-top", "-unit=ns", "-nodefraction=0", focus])?;
        let total = desk.folded(&format!("{file} {filter}"))?.weight("");
        assert!(
            top.contains(&format!("accounting for {total}ns")) && top.contains("score_request"),
            "{total}: {top}"
        );
    }
    Ok(())
}

fn pprof_shows_the_time_the_period_the_build_and_the_lines(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    let target = workload.start(&["split"])?;
    let date = |format: &str| anyhow::Ok(lab::output(Command::new("date").arg(format))?.trim().to_owned());
    let before = date("+%F %T")?;
    desk.run(&format!("record -F 500 -d 1500ms -p {} -o a.clens", target.pid()))?;
    let after = date("+%F %T")?;
    desk.run("flamegraph a.clens --from 200ms --to 1200ms -o a.pb.gz")?;

    let raw = pprof(desk, &["-raw"])?;
    let time = raw.lines().find_map(|line| line.strip_prefix("Time: ")?.get(..19)).context("no time")?;
    assert!((before.as_str()..=after.as_str()).contains(&time), "{time} is not from {before} to {after}");
    let notes = lab::output(Command::new("readelf").arg("-n").arg(&workload.path))?;
    let build_id =
        notes.split("Build ID: ").nth(1).and_then(|rest| rest.lines().next()).context("no build id")?;
    for words in
        ["PeriodType: cpu nanoseconds\nPeriod: 2000000\n", "Duration: 1s\n", &format!(" stacks {build_id} ")]
    {
        assert!(raw.contains(words), "{words}: {raw}");
    }
    let source = std::fs::read_to_string(lab::repository().join("tests/workloads/stacks.c"))?;
    let top = pprof(desk, &["-top", "-lines", "-cum"])?;
    let line_of_main =
        top.lines().find(|line| line.contains(" main ")).and_then(|line| line.rsplit_once("stacks.c:"));
    let number: usize = line_of_main.with_context(|| top.clone())?.1.trim().parse()?;
    assert!(source.lines().nth(number - 1).is_some_and(|line| line.contains("three_parts")), "{top}");
    Ok(())
}

fn a_timeline_has_every_sample_and_the_slowest_requests(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/api", 2), ("/slow", 1)], 120)?;
    desk.run(&format!("record --budget off -F 500 -d 1s -p {} -o a.clens", server.pid()))?;
    let column = |table: &Value, name: &str| table[name].as_array().cloned().unwrap_or_default();
    for (filter, has_slow) in [("", true), ("--route /api", false)] {
        desk.run(&format!("flamegraph a.clens {filter} -o a.json"))?;
        let timeline: Value = serde_json::from_str(&desk.read("a.json")?)?;
        let (mut weight, mut longest_ms) = (0.0, 0.0f64);
        for thread in column(&timeline, "threads") {
            weight += column(&thread["samples"], "weight").iter().map(number).sum::<f64>();
            let times = column(&thread["markers"], "startTime")
                .into_iter()
                .zip(column(&thread["markers"], "endTime"));
            let routes =
                column(&thread["markers"], "data").into_iter().map(|data| number(&data["route"]) as usize);
            let slow = times.zip(routes).filter(|(_, route)| thread["stringArray"][route] == "/slow");
            longest_ms =
                slow.map(|((start, end), _)| number(&end) - number(&start)).fold(longest_ms, f64::max);
        }
        let total_ns = weight * number(&timeline["meta"]["interval"]) * 1e6;
        assert_eq!(total_ns, desk.folded(&format!("a.clens {filter}"))?.weight(""));
        assert_eq!(longest_ms >= 19.0, has_slow, "{longest_ms}");
    }
    desk.fails("flamegraph a.clens --inverted -o a.json.gz", 2, &["one plain profile"])
}

fn hostile_names_stay_text_in_every_format(desk: &Desk) -> Result<()> {
    let name = b"a;b</script><img src=x onerror=planted()>\"'&\xff\x1b[2J";
    desk.write("in.txt", [&b"app 1 1.0: 5 cycles:\n\t10 "[..], name, b" (/bin/app)\n"].concat())?;
    desk.run("import in.txt -o a.clens")?;
    for line in
        ["flamegraph a.clens -o a.svg", "flamegraph a.clens -o a.pb.gz", "report a.clens --html a.html"]
    {
        desk.run(line)?;
    }
    for file in ["a.svg", "a.html"] {
        let (document, errors) = crate::browser::open(desk, file)?;
        assert!(
            errors.is_empty() && !document.contains("parsererror") && document.contains("a;b&lt;/script&gt;"),
            "{file}: {errors:?}"
        );
    }
    assert_eq!(desk.folded("a.clens")?.0.iter().map(|line| line.0.len()).collect::<Vec<_>>(), [2]);
    let top = pprof(desk, &["-top"])?;
    assert!(top.contains("a;b</script>") && !top.contains('\x1b'), "{top}");
    Ok(())
}
