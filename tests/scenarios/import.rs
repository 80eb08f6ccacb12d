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
    deferred_call_chains_join_their_samples: [],
    a_weight_is_found_after_branch_counters: [],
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

/// A `perf.data` in the pipe format, made by hand, for what the installed perf is too old to write.
struct PerfPipe(Vec<u8>);

impl PerfPipe {
    const MMAP: u64 = 1;
    const SAMPLE: u64 = 9;
    const CALLCHAIN_DEFERRED: u64 = 22;
    const HEADER_ATTR: u64 = 64;
    /// The process and thread ids, which share a word. Both are 7.
    const TASK: u64 = 7 << 32 | 7;

    /// Starts a file with one software event. Its samples hold an address, `TASK`, and then `more_fields`.
    fn new(more_fields: u64, branch_sample_type: u64) -> Self {
        const SAMPLE_IP_AND_TID: u64 = 0b11;
        let mut attribute = [0; 16];
        // The first word holds the event's type and the attribute's size, and the third its period.
        attribute[..4].copy_from_slice(&[128 << 32 | 1, 0, 1, SAMPLE_IP_AND_TID | more_fields]);
        attribute[9] = branch_sample_type;
        PerfPipe([*b"PERFILE2", 16u64.to_le_bytes()].concat()).with(Self::HEADER_ATTR, &attribute)
    }

    fn with(mut self, record_type: u64, body: &[u64]) -> Self {
        const MISC_USER: u64 = 2;
        let header = (8 + size_of_val(body) as u64) << 48 | MISC_USER << 32 | record_type;
        self.0.extend([header].iter().chain(body).flat_map(|word| word.to_le_bytes()));
        self
    }

    /// Maps a page of code at `start`.
    fn with_code(self, start: u64, path: &[u8; 8]) -> Self {
        self.with(Self::MMAP, &[Self::TASK, start, 0x1000, 0, u64::from_le_bytes(*path)])
    }
}

fn deferred_call_chains_join_their_samples(desk: &Desk) -> Result<()> {
    const SAMPLE_CALLCHAIN: u64 = 1 << 5;
    let (kernel, deferred, in_kernel) = (-128i64 as u64, -640i64 as u64, 0xffff_ffff_8100_0000);
    let sample = |cookie| [in_kernel, PerfPipe::TASK, 4, kernel, in_kernel, deferred, cookie];
    let file = PerfPipe::new(SAMPLE_CALLCHAIN, 0)
        .with_code(0x1000, b"/caller\0")
        .with_code(0x2000, b"/callee\0")
        .with(PerfPipe::SAMPLE, &sample(1))
        .with(PerfPipe::SAMPLE, &sample(2))
        .with(PerfPipe::SAMPLE, &sample(1))
        .with(PerfPipe::CALLCHAIN_DEFERRED, &[1, 2, 0x2010, 0x1010]);
    desk.write("perf.data", file.0)?;
    import(desk, &desk.path("perf.data"))?;
    let folded = desk.folded("a.clens")?;
    let weight_of = |modules: &[&str]| {
        // A stack's first frame is its thread.
        folded.weight_where(|stack| {
            stack.len() == modules.len() + 1
                && stack[1..].iter().zip(modules).all(|(frame, module)| frame.contains(module))
        })
    };
    assert_eq!(
        (weight_of(&["caller", "callee", "kernel"]), weight_of(&["kernel"])),
        (2.0, 1.0),
        "{:?}",
        folded.0
    );
    Ok(())
}

fn a_weight_is_found_after_branch_counters(desk: &Desk) -> Result<()> {
    let (branch_stack, weight, data_source) = (1 << 11, 1 << 14, 1 << 15);
    let (any_branch, counters, load) = (1 << 3, 1 << 19, 1 << 1);
    // Each of two branches has three words, and then each has a word of counters.
    let branches = [2, 0x1010, 0x1020, 0, 0x1030, 0x1040, 0, 5, 6];
    let file = PerfPipe::new(branch_stack | weight | data_source, any_branch | counters)
        .with(PerfPipe::SAMPLE, &[&[0x1010, PerfPipe::TASK], &branches[..], &[240, load]].concat());
    desk.write("perf.data", file.0)?;
    import(desk, &desk.path("perf.data"))?;
    assert_eq!(desk.folded("a.clens --weight latency")?.weight(""), 240.0);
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
