//! `host`, on file trees shaped like other machines, and on this one.

use crate::needs::captures;
use crate::support::{Desk, find, number};
use anyhow::{Context, Result};
use roxmltree::Node;
use serde_json::{Value, json};

crate::scenarios! {
    public_topologies_are_read_rightly: [Captures],
    a_9965_is_gen13_and_departs_without_smt: [],
    measurements_are_stored_and_compared: [Alone, Caches],
}

#[derive(Default)]
struct Cpu {
    id: u32,
    socket: u32,
    siblings: Vec<u32>,
    l2_bytes: u64,
    l3_bytes: u64,
    l3_cpus: Vec<u32>,
}

fn describe(desk: &Desk, root: &str, model: &str, cpus: &[Cpu], nodes: u32) -> Result<Value> {
    let list = |ids: &mut dyn Iterator<Item = &u32>| ids.map(u32::to_string).collect::<Vec<_>>().join(",");
    desk.write(&format!("{root}/proc/cpuinfo"), format!("model name\t: {model}\n"))?;
    let write =
        |path: String, text: String| desk.write(&format!("{root}/sys/devices/system/{path}"), text + "\n");
    write("cpu/online".into(), list(&mut cpus.iter().map(|cpu| &cpu.id)))?;
    for node in 0..nodes {
        write(
            format!("node/node{node}/cpulist"),
            list(&mut cpus.iter().filter(|cpu| cpu.l3_cpus[0] / 16 % nodes == node).map(|cpu| &cpu.id)),
        )?;
    }
    for cpu in cpus {
        for (file, text) in [
            ("topology/physical_package_id", cpu.socket.to_string()),
            ("topology/thread_siblings_list", list(&mut cpu.siblings.iter())),
            ("cache/index0/level", "2".into()),
            ("cache/index0/size", format!("{}K", cpu.l2_bytes >> 10)),
            ("cache/index1/level", "3".into()),
            ("cache/index1/size", format!("{}K", cpu.l3_bytes >> 10)),
            ("cache/index1/shared_cpu_list", list(&mut cpu.l3_cpus.iter())),
        ] {
            write(format!("cpu/cpu{}/{file}", cpu.id), text)?;
        }
    }
    desk.json(&format!("host --json --root {root}"))
}

fn summary(host: &Value) -> Value {
    let (facts, setting) =
        (
            ["sockets", "cores", "threads"].map(|key| &host[key]),
            |name: &str| &host["settings"][name]["value"],
        );
    let l3: Vec<_> = host["l3_domains"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|domain| number(&domain["bytes"]) / 1048576.0)
        .collect();
    json!([
        facts,
        l3.len(),
        l3.iter().sum::<f64>(),
        setting("smt"),
        setting("numa_per_socket"),
        host["generation"]
    ])
}

/// Reads one hardware thread from hwloc's XML.
fn cpu(thread: Node) -> Option<Cpu> {
    let above = |kind| thread.ancestors().find(|node| node.attribute("type") == Some(kind));
    let id = |node: Node| node.attribute("os_index")?.parse().ok();
    let threads = |kind| {
        Some(
            above(kind)?
                .descendants()
                .filter(|node| node.attribute("type") == Some("PU"))
                .filter_map(id)
                .collect(),
        )
    };
    let size = |kind| above(kind)?.attribute("cache_size")?.parse().ok();
    Some(Cpu {
        id: id(thread)?,
        socket: id(above("Package")?)?,
        siblings: threads("Core")?,
        l2_bytes: size("L2Cache")?,
        l3_bytes: size("L3Cache")?,
        l3_cpus: threads("L3Cache")?,
    })
}

fn public_topologies_are_read_rightly(desk: &Desk) -> Result<()> {
    for (name, expected) in [
        ("AMD-19h-Zen3-2xEpyc-7763", json!([[2, 128, 128], 16, 512.0, "off", "0", null])),
        ("AMD-19h-Zen4-2xEpyc-9654", json!([[2, 192, 384], 24, 768.0, "on", "0", null])),
        ("AMD-1Ah-Zen5StrixPoint-RyzenAI9HX370", json!([[1, 12, 24], 2, 24.0, "on", "1", null])),
        ("Intel-Skylake-2xXeon6140", json!([[2, 36, 72], 2, 49.5, "on", "0", null])),
    ] {
        let xml = std::fs::read_to_string(captures().join(format!("topology/{name}.xml")))?;
        let tree = roxmltree::Document::parse_with_options(
            &xml,
            roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() },
        )?;
        let model = tree
            .descendants()
            .find(|node| node.attribute("name") == Some("CPUModel"))
            .and_then(|node| node.attribute("value"));
        let cpus: Option<Vec<_>> =
            tree.descendants().filter(|node| node.attribute("type") == Some("PU")).map(cpu).collect();
        let host =
            describe(desk, name, model.context("no model")?, &cpus.context("a thread lacks a cache")?, 1)?;
        assert_eq!(summary(&host), expected, "{name}");
        assert!(
            host["settings"]["boost"]["value"].is_null() && host["settings"]["boost"]["reason"].is_string()
        );
    }
    Ok(())
}

fn a_9965_is_gen13_and_departs_without_smt(desk: &Desk) -> Result<()> {
    let turin = |threads: u32| {
        let of_cores = |first: u32, cores: u32| {
            (0..threads).filter(|id| (first..first + cores).contains(&(id % 192))).collect()
        };
        let cpu = |id: u32| Cpu {
            id,
            socket: 0,
            siblings: of_cores(id % 192, 1),
            l2_bytes: 1 << 20,
            l3_bytes: 32 << 20,
            l3_cpus: of_cores(id % 192 / 16 * 16, 16),
        };
        describe(
            desk,
            &threads.to_string(),
            "AMD EPYC 9965 192-Core Processor",
            &(0..threads).map(cpu).collect::<Vec<_>>(),
            4,
        )
    };
    let host = turin(384)?;
    assert_eq!(
        (summary(&host), &host["departures"]),
        (json!([[1, 192, 384], 12, 384.0, "on", "4", "gen13"]), &json!([]))
    );
    assert_eq!(find(&turin(192)?["departures"], "setting", "threads")?["expected"], "384");
    desk.fails("host --root nowhere", 2, &["--root"])
}

fn measurements_are_stored_and_compared(desk: &Desk) -> Result<()> {
    let memory = &desk.json("host --measure --yes --json -o a.clens --html a.html")?["memory"];
    assert!(
        number(&memory["latency_ns"]["dram"]["value"]) > 0.0
            && number(&memory["bandwidth"]["triad"]["value"]) > 0.0,
        "{memory}"
    );
    assert!(
        desk.read("a.html")?.contains("<polyline")
            && desk.run("report --full a.clens")?.contains("Latency ladder")
    );
    assert_eq!(desk.report("a.clens")?["memory"], *memory);
    desk.run("host --measure --yes --setting memory_encryption=planted -o b.clens")?;
    let found = desk.json("compare --baseline a.clens --candidate b.clens --json")?;
    assert_eq!(find(&found["metrics"], "name", "triad_bandwidth")?["basis"], "within-run");
    assert_eq!(
        find(&found["candidates"][0]["settings"], "name", "memory_encryption")?["candidate"][0],
        "planted"
    );
    Ok(())
}
