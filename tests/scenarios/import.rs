//! Imports of real captures, against perf's own reading of them.

use crate::needs::captures;
use crate::support::{Desk, Folded, find, number};
use anyhow::Result;
use lab::Workload;
use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

crate::scenarios! {
    every_capture_has_perfs_sample_counts: [Captures],
    pebs_loads_have_perfs_latency_and_source: [Captures],
    perf_script_texts_give_the_expected_stacks: [Captures],
    a_fresh_perf_recording_has_names_in_each_form: [Root, Perf],
    a_groups_members_get_perfs_totals: [Root, Perf],
    dwarf_call_graphs_are_said_to_be_left_out: [Root, Perf],
    folded_stacks_come_back_unchanged: [],
    a_damaged_capture_never_panics: [Captures],
    foreign_input_is_refused_and_leaves_no_file: [],
}

fn import(desk: &Desk, input: &std::path::Path) -> Result<serde_json::Value> {
    lab::output(desk.command("import --force -o a.clens").arg(input))?;
    desk.report("a.clens")
}

fn every_capture_has_perfs_sample_counts(desk: &Desk) -> Result<()> {
    let mut checked = 0;
    for entry in fs::read_dir(captures().join("perf-data"))? {
        let path = entry?.path().to_string_lossy().into_owned();
        let Some(stem) = path.strip_suffix(".perf.data") else { continue };
        let (report, stats) =
            (import(desk, path.as_ref())?, fs::read_to_string(format!("{stem}.stats.txt"))?);
        for pair in stats.lines().collect::<Vec<_>>().windows(2) {
            if let Some((event, count)) =
                pair[0].strip_suffix(" stats:").zip(pair[1].trim().strip_prefix("SAMPLE events:"))
            {
                // perf adds the host modifier to a name that the file spells without it.
                assert_eq!(
                    find(&report["events"], "name", event.trim_end_matches('H'))?["samples"],
                    count.trim().parse::<u64>()?,
                    "{path}"
                );
                checked += 1;
            }
        }
    }
    assert!(checked >= 14, "{checked}");
    Ok(())
}

fn pebs_loads_have_perfs_latency_and_source(desk: &Desk) -> Result<()> {
    import(desk, &captures().join("perf-data/skx-pebs-ldlat.perf.data"))?;
    let mut expected: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    for line in fs::read_to_string(captures().join("perf-data/skx-pebs-ldlat.samples.txt"))?.lines() {
        let level =
            line.split("|LVL ").nth(1).and_then(|rest| rest.split([' ', '/']).next()).unwrap_or_default();
        expected
            .entry(level.to_lowercase())
            .or_default()
            .push(line.split_whitespace().nth_back(1).unwrap_or_default().parse()?);
    }
    assert_eq!(expected.values().flatten().count(), 14);
    let found = desk.json("report --json a.clens")?["groups"][0]["mem_latency"].take();
    for (level, cycles) in &expected {
        assert_eq!(
            (number(&found[level]["samples"]), number(&found[level]["mean"])),
            (cycles.len() as f64, cycles.iter().sum::<f64>() / cycles.len() as f64),
            "{level}: {found}"
        );
    }
    assert_eq!(desk.folded("a.clens --weight latency")?.weight(""), expected.values().flatten().sum::<f64>());
    Ok(())
}

fn perf_script_texts_give_the_expected_stacks(desk: &Desk) -> Result<()> {
    for name in ["perf-cycles-instructions-01", "perf-rust-Yamakaky-dcpu"] {
        import(desk, &captures().join(format!("perf-script/{name}.txt")))?;
        let expected = fs::read_to_string(captures().join(format!("perf-script/{name}-collapsed-all.txt")))?;
        let stacks = |folded: Folded| {
            folded.0.into_iter().map(|(stack, weight)| (stack.join(";"), weight)).collect::<BTreeMap<_, _>>()
        };
        let (ours, theirs) =
            (stacks(desk.folded("a.clens")?), stacks(Folded::parse(&expected.replace("_[k]", ""))?));
        let differences: Vec<_> =
            ours.iter().filter(|(stack, weight)| theirs.get(*stack) != Some(weight)).collect();
        assert!(differences.is_empty() && ours.len() == theirs.len(), "{name}: {differences:?}");
    }
    Ok(())
}

fn a_fresh_perf_recording_has_names_in_each_form(desk: &Desk) -> Result<()> {
    let workload = Workload::build("stacks")?;
    let record = format!(
        "perf record -q -N -e cpu-clock -g -o file.data {} split >/dev/null",
        workload.path.display()
    );
    let script = format!(
        "{record} && perf script -i file.data >script.txt && perf inject -i file.data -o - >pipe.data"
    );
    lab::output(Command::new("sh").args(["-c", &script]).env("ROUNDS", "1000").current_dir(desk.path("")))?;
    let mut counts = Vec::new();
    for name in ["file.data", "script.txt", "pipe.data"] {
        counts.push(number(&import(desk, &desk.path(name))?["events"][0]["samples"]));
        assert!(name == "pipe.data" || desk.folded("a.clens")?.share("spin") > 0.8, "{name}");
    }
    assert!(counts[0] > 0.0 && counts == [counts[0]; 3], "{counts:?}");
    Ok(())
}

fn a_groups_members_get_perfs_totals(desk: &Desk) -> Result<()> {
    let script = "perf record -q -N -e '{cpu-clock,page-faults}:S' -F 999 --per-thread -o perf.data -- \
        dd if=/dev/zero of=/dev/null bs=200M count=2 status=none && perf script -i perf.data >script.txt \
        && perf script -i perf.data -F event,period";
    let listed = lab::output(Command::new("sh").args(["-c", script]).current_dir(desk.path("")))?;
    let periods = listed.lines().filter(|line| line.contains("page-faults"));
    let total: f64 = periods.filter_map(|line| line.split_whitespace().next()?.parse::<f64>().ok()).sum();
    for name in ["perf.data", "script.txt"] {
        import(desk, &desk.path(name))?;
        let imported = desk.folded("a.clens -e page-faults")?.weight_where(|_| true);
        assert!(total > 0.0 && imported == total, "{name}: {imported} of {total}");
    }
    Ok(())
}

fn dwarf_call_graphs_are_said_to_be_left_out(desk: &Desk) -> Result<()> {
    let record = "record -q -N -e cpu-clock --call-graph dwarf -o perf.data -- dd if=/dev/zero of=/dev/null count=100000";
    lab::output(Command::new("perf").args(record.split(' ')).current_dir(desk.path("")))?;
    let notes = import(desk, &desk.path("perf.data"))?["notes"].to_string();
    assert!(notes.contains("callers in user code are left out") && notes.contains("perf script"), "{notes}");
    Ok(())
}

fn folded_stacks_come_back_unchanged(desk: &Desk) -> Result<()> {
    let text = "app;main;fn with spaces <T> 12\napp;main;other 3\nlone 1\n";
    desk.write("in.txt", format!("\u{feff}{}", text.replace('\n', "\r\n")))?;
    let report = import(desk, &desk.path("in.txt"))?;
    assert!(report["stacks"]["complete"].is_null() && report["imported"] == "folded stacks");
    desk.folded("a.clens")?;
    assert_eq!(desk.read("out.folded")?, text);
    Ok(())
}

fn a_damaged_capture_never_panics(desk: &Desk) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(5);
    for name in ["skl-group", "skx-piped", "graviton1-zstd"].repeat(60) {
        let mut bytes = fs::read(captures().join(format!("perf-data/{name}.perf.data")))?;
        for _ in 0..random.usize(1..40) {
            let at = random.usize(8..bytes.len());
            bytes[at] = random.u8(..);
        }
        desk.write("in.data", &bytes)?;
        let done = desk.command("import in.data --force -o a.clens").output()?;
        assert!(
            matches!(done.status.code(), Some(0 | 2)),
            "{name}: {}",
            String::from_utf8_lossy(&done.stderr)
        );
    }
    Ok(())
}

fn foreign_input_is_refused_and_leaves_no_file(desk: &Desk) -> Result<()> {
    for (content, words) in [
        ("a;b 1\nsome prose\n", "line 2"),
        ("a 1\rb 2\r", "carriage return"),
        ("", "no samples"),
        ("a;b 0.45\na;c 0.6\n", "multiply them"),
        ("a;b 10 12\na;c 0 3\n", "two weights"),
        ("\x1f\0\0", "not perf.data"),
        ("PERFILE2abc", "damaged"),
    ] {
        desk.write("in", content)?;
        desk.fails("import in -o a.clens", 2, &[words])?;
        assert!(!desk.path("a.clens").exists());
    }
    desk.fails("import in --force -o in", 2, &["would be lost"])
}
