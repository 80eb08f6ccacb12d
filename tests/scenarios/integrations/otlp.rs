//! OTLP profiles, as the OpenTelemetry Collector's own receiver reads them.

use super::serve;
use crate::containers::among_pods;
use crate::support::{Desk, Folded, number, until};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Recorder, Server, free_address};
use serde_json::Value;
use std::collections::BTreeMap;
use std::process::Command;

crate::scenarios! {
    the_receiver_reads_a_file_with_the_same_stacks: [Alone, Integrations, Root, Nginx, Namespaces, Curl],
    the_agent_sends_each_recording_once_the_collector_is_up: [Alone, Integrations, Root, Nginx],
}

fn received(desk: &Desk) -> Vec<Value> {
    desk.read("received").unwrap_or_default().lines().flat_map(serde_json::from_str).collect()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The weight of each stack, thread first, in the profiles of this type and on this route.
fn stacks(profiles: &[Value], kind: &str, route: Option<&str>) -> BTreeMap<Vec<String>, f64> {
    let mut all = BTreeMap::new();
    let samples = profiles
        .iter()
        .filter(|profile| profile["type"] == kind)
        .flat_map(|profile| list(&profile["samples"]));
    for sample in
        samples.filter(|sample| route.is_none_or(|route| sample["attributes"]["http.route"] == route))
    {
        let names = [&sample["attributes"]["thread.name"]]
            .into_iter()
            .chain(list(&sample["frames"]).map(|frame| &frame["name"]));
        *all.entry(names.filter_map(Value::as_str).map(String::from).collect()).or_default() +=
            number(&sample["value"]);
    }
    all
}

fn by_stack(folded: Folded) -> BTreeMap<Vec<String>, f64> {
    folded.0.into_iter().collect()
}

fn the_receiver_reads_a_file_with_the_same_stacks(desk: &Desk) -> Result<()> {
    let (server, address) = (Server::start(Kind::Fl1, 2, Cpus::Any)?, free_address()?);
    let _load = Load::start(&server, &[("/api", 16), ("/static", 16)], 60)?;
    let _collector = serve(desk, "collector", &address.to_string(), address, "received")?;
    let workers = server.process.family();
    let pods = [(workers[1], "edge-1_lab_proxy"), (workers[2], "edge-2_lab_proxy")];
    let line = "record --pod 'lab/edge-*' -F 500 -d 2s --generation gen12 --label site=ams -o a.clens";
    Recorder::start(&mut among_pods(desk, &pods, line))?.finish()?;
    desk.run("flamegraph a.clens -o a.otlp")?;
    let mut post = Command::new("curl");
    post.current_dir(desk.path("")).args([
        "-sSf",
        "-H",
        "Content-Type: application/x-protobuf",
        "--data-binary",
        "@a.otlp",
    ]);
    lab::output(post.arg(format!("http://{address}/v1development/profiles")))?;

    let (profiles, report) = (received(desk), desk.report("a.clens")?);
    assert_eq!(stacks(&profiles, "cpu", None), by_stack(desk.folded("a.clens")?));
    assert_eq!(stacks(&profiles, "cpu", Some("/api")), by_stack(desk.folded("a.clens --route /api")?));
    for (pid, pod) in [(workers[1], "edge-1"), (workers[2], "edge-2")] {
        let of_pod = Vec::from_iter(
            profiles.iter().filter(|profile| profile["resource"]["k8s.pod.name"] == pod).cloned(),
        );
        assert_eq!(stacks(&of_pod, "cpu", None), by_stack(desk.folded(&format!("a.clens -p {pid}"))?));
        let Value::Object(resource) = &of_pod[0]["resource"] else { panic!("no resource") };
        let values =
            ["cachelens.generation", "site", "k8s.container.name", "container.id"].map(|key| &resource[key]);
        assert_eq!(values, ["gen12", "ams", "proxy", &format!("{pid:064}")]);
        assert_eq!(
            (&of_pod[0]["time"], number(&of_pod[0]["duration"])),
            (&report["started_unix_ns"], number(&report["duration_ns"]))
        );
        assert!(of_pod[0]["unit"] == "nanoseconds" && of_pod[0]["period"] == 2_000_000);
    }
    let frames = || {
        profiles
            .iter()
            .flat_map(|profile| list(&profile["samples"]))
            .flat_map(|sample| list(&sample["frames"]))
    };
    assert!(frames().any(|frame| frame["mapping"]["process.executable.build_id.gnu"].is_string()));
    assert!(
        frames().any(|frame| frame["file"].to_string().contains("proxy.lua") && number(&frame["line"]) > 0.0)
    );
    Ok(())
}

fn the_agent_sends_each_recording_once_the_collector_is_up(desk: &Desk) -> Result<()> {
    let (server, address) = (Server::start(Kind::Fl1, 1, Cpus::Any)?, free_address()?);
    let _load = Load::start(&server, &[("/api", 2), ("/faults", 1)], 120)?;
    let flags =
        format!("--dir kept --listen 127.0.0.1:0 --rotate 1s -F 499 -e page-faults --otlp http://{address}");
    let mut agent = desk.start(&format!("agent -p {} {flags}", server.pid()))?;
    agent.expect("warning: the server is not available")?;
    let _collector = serve(desk, "collector", &address.to_string(), address, "received")?;
    until("three recordings", || received(desk).len() >= 6)?;
    agent.stop()?;
    assert_eq!(desk.path("kept/unsent-otlp").read_dir()?.count(), 0);
    for (kind, flag) in [("cpu", ""), ("page-faults", "-e page-faults")] {
        assert_eq!(
            stacks(&received(desk), kind, None),
            by_stack(desk.folded(&format!("kept {flag}"))?),
            "{kind}"
        );
    }
    Ok(())
}
