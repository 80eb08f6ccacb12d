//! The hardware path: on a PMU where there is one, and on software stand-ins everywhere.

use crate::support::{Desk, find, fixture, number, route};
use anyhow::Result;
use lab::Workload;

crate::scenarios! {
    each_real_cpuinfo_picks_its_profile: [Captures],
    stand_in_events_run_from_attach_to_html: [Alone, Root],
    the_self_test_checks_each_event_that_it_can: [Alone, Root, NoPmu],
    the_self_test_fails_an_event_that_reads_wrongly: [Alone, Root, NoPmu],
    pmu_cycle_samples_show_a_planted_split: [Alone, Root, Pmu],
    pmu_instructions_are_charged_within_two_per_cent: [Alone, Root, Pmu],
    pmu_counters_take_turns_when_too_many_are_asked_for: [Alone, Root, Pmu],
}

fn each_real_cpuinfo_picks_its_profile(desk: &Desk) -> Result<()> {
    for (file, profile) in [
        ("amazon-neoverse_n1", "neoverse-n1"),
        ("amazon-neoverse_v1", "neoverse"),
        ("rhel9-neoverse_v2", "neoverse"),
        ("rhel7-skylake_avx512", "skylake"),
        ("unknown-sapphirerapids", "sapphirerapids"),
        ("ubuntu20.04-zen3", "zen3"),
        ("rocky8.5-zen4", "zen4"),
        ("rocky9-zen5", "zen5"),
    ] {
        let path = crate::needs::captures().join(format!("cpuinfo/linux-{file}.txt"));
        assert_eq!(lab::output(desk.command("doctor --cpuinfo").arg(path))?.split(':').next(), Some(profile));
    }
    Ok(())
}

fn record_requests(desk: &Desk, flags: &str, work: &[&str], requests: &str) -> Result<serde_json::Value> {
    let workload = Workload::build("requests")?;
    let mut record = desk.command(&format!("record --budget off {flags} -o a.clens"));
    lab::output(
        record.args(Workload::MARKERS).arg("--").arg(&workload.path).args(work).env("REQUESTS", requests),
    )?;
    desk.report("a.clens")
}

fn stand_in_events_run_from_attach_to_html(desk: &Desk) -> Result<()> {
    let report =
        record_requests(desk, &format!("--profiles {}", fixture("profiles")), &["faults", "5"], "1000")?;
    let served = route(&report, "request_start")?;
    assert_eq!(served["counters"]["l3-misses"]["p50"], 5.0);
    assert!(served["mem_latency"].is_null(), "a software sample has no latency");
    for (event, source) in [("l3-misses", "page-faults"), ("mem-latency", "minor-faults")] {
        assert_eq!(find(&report["events"], "name", event)?["source"], source);
        let region = find(&served["regions"], "event", event)?;
        assert!(
            region["region"]
                .as_str()
                .is_some_and(|name| name.starts_with("shared memory") && name.contains("20 KiB")),
            "{region}"
        );
        assert!((4500.0..=5000.0).contains(&number(&region["samples"])), "{region}");
    }
    let misses = desk.folded("a.clens -e l3-misses --route request_start")?;
    let planted = misses.weight_where(|stack| stack.last().is_some_and(|leaf| leaf == "faults"));
    assert_eq!(planted, 5000.0, "{:?} {}", desk.folded("a.clens -e l3-misses")?, report["events"]);
    let group = &desk.json("report --json a.clens")?["groups"][0];
    assert_eq!(number(&find(&group["functions"], "name", "faults")?["l3_misses_per_request"]).round(), 5.0);
    // The profile scales one clock by ten and divides it by another, which is read a moment later.
    for l3 in report["l3_domains"].as_array().into_iter().flatten() {
        assert!((8.0..12.5).contains(&number(&l3["miss_latency"])), "{l3}");
    }
    assert_eq!(
        report["l3_domains"].as_array().map(Vec::len),
        report["host"]["l3_domains"].as_array().map(Vec::len)
    );

    desk.run("report a.clens --html a.html")?;
    let page = desk.read("a.html")?;
    assert!(page.contains("l3-misses, from page-faults") && page.contains("Which memory"));
    desk.fails("flamegraph a.clens -e mem-latency --weight latency -o a.svg", 2, &["no latency"])
}

fn the_self_test_checks_each_event_that_it_can(desk: &Desk) -> Result<()> {
    // Its verdicts on time depend on the machine's load, so the exit status is not checked here.
    let done = desk.command("doctor --self-test --yes --json").output()?;
    let readings = serde_json::from_slice::<serde_json::Value>(&done.stdout)?["self_test"].take();
    assert_eq!(find(&readings, "event", "page-faults")?["verdict"], "pass", "{readings}");
    assert_eq!(find(&readings, "event", "l3-misses")?["verdict"], "unavailable");
    Ok(())
}

fn the_self_test_fails_an_event_that_reads_wrongly(desk: &Desk) -> Result<()> {
    let done = desk
        .command(&format!("doctor --self-test --yes --json --profiles {}", fixture("profiles")))
        .output()?;
    let readings = serde_json::from_slice::<serde_json::Value>(&done.stdout)?["self_test"].take();
    assert_eq!(
        (done.status.code(), find(&readings, "event", "l3-misses")?["verdict"].as_str()),
        (Some(1), Some("fail"))
    );
    Ok(())
}

/// Each part lasts for many periods, so chance plays little part even where few interrupts arrive.
fn pmu_cycle_samples_show_a_planted_split(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    lab::output(
        desk.command("record -e cycles -c 1000003 -o a.clens --")
            .arg(&workload.path)
            .args(["split", "3000000"])
            .env("ROUNDS", "30"),
    )?;
    let cycles = desk.folded("a.clens -e cycles")?;
    let ratio = cycles.weight("three_parts") / cycles.weight("one_part");
    eprint!("(ratio {ratio:.3}) ");
    assert!((ratio / 3.0 - 1.0).abs() < 0.05, "{cycles:?}");
    Ok(())
}

fn pmu_instructions_are_charged_within_two_per_cent(desk: &Desk) -> Result<()> {
    let report = record_requests(desk, "-F 1", &["counted", "50000"], "500")?;
    let served = route(&report, "request_start")?;
    let charged =
        number(&served["counters"]["instructions"]["mean"]) - number(&served["probe_counts"]["instructions"]);
    eprint!("({charged:.0} of 100000) ");
    assert!((charged / 100_000.0 - 1.0).abs() < 0.02 && served["cycles"]["source"] == "pmu", "{served}");
    assert!(number(&served["ipc"]) > 0.0);
    Ok(())
}

fn pmu_counters_take_turns_when_too_many_are_asked_for(desk: &Desk) -> Result<()> {
    let profile = "title = 'small'\ncounters = 2\nwatchdog_takes_counter = false\nsample = []\ncount = ['instructions', 'instructions:u']\n[events]";
    desk.write("profiles/events/small.toml", profile)?;
    let report =
        record_requests(desk, "-F 1 -d 2200ms --profiles profiles", &["counted", "500000"], "10000000")?;
    for name in ["instructions", "instructions:u"] {
        assert!(find(&report["events"], "name", name)?["caveats"].to_string().contains("multiplexed"));
        let median = number(&route(&report, "request_start")?["counters"][name]["p50"]);
        assert!((median / 1e6 - 1.0).abs() < 0.05, "{name}: {median}");
    }
    Ok(())
}
