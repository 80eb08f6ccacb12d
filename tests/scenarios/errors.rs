//! Each mistake gets one error, with the cause, the fix and the exit status.

use crate::support::{CACHELENS, Desk, fails, fixture};
use anyhow::Result;
use lab::{Cpus, Kind, Server, Workload};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

crate::scenarios! {
    no_privilege: [],
    no_such_target: [],
    an_idle_target: [Root, Nginx],
    an_unknown_symbol_or_event: [Root],
    a_missing_or_foreign_file: [],
    a_folder_is_reported_without_its_unreadable_files: [],
    an_unwritable_output: [Root],
    a_recording_is_never_overwritten_by_accident: [Root],
    sensitivity_asks_first: [Root],
}

const NOBODY: u32 = 65534;

fn no_privilege(desk: &Desk) -> Result<()> {
    std::fs::set_permissions(desk.path(""), PermissionsExt::from_mode(0o777))?;
    std::fs::copy(CACHELENS, desk.path("cachelens"))?;
    let unprivileged = |line: &str| {
        let mut command = Command::new(desk.path("cachelens"));
        command.current_dir(desk.path("")).args(line.split(' '));
        if lab::is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    fails(&mut unprivileged("record -o a.clens -- /bin/true"), 4, &["privileges", "sudo"])?;
    fails(&mut unprivileged("sensitivity --yes -o a.clens -- /bin/true"), 4, &["sudo"])?;
    assert!(!desk.path("a.clens").exists());
    assert!(lab::output(&mut unprivileged("doctor"))?.contains("can't record"));
    Ok(())
}

fn no_such_target(desk: &Desk) -> Result<()> {
    desk.fails("record -p 4194305 -o a.clens", 2, &["4194305", ";"])?;
    desk.fails("record --name no-such-name -o a.clens", 2, &["no-such-name", ";"])?;
    desk.fails("record -o a.clens -- no-such-command", 2, &["no-such-command", ";"])
}

fn an_idle_target(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    desk.fails(&format!("record -d 1s -p {} -o a.clens", server.pid()), 2, &["idle", "traffic"])?;
    let target = Workload::build("requests")?.start(&["idle"])?;
    desk.fails(&format!("record -d 1s -p {} -o a.clens", target.pid()), 2, &["idle", "load"])?;
    assert!(!desk.path("a.clens").exists());
    Ok(())
}

fn an_unknown_symbol_or_event(desk: &Desk) -> Result<()> {
    let workload = Workload::build("requests")?;
    let target = workload.start(&["idle"])?;
    let record = format!("record -p {} -o a.clens", target.pid());
    desk.fails(
        &format!("{record} --request-start request_strat --request-end request_end"),
        2,
        &["request_strat", "request_start"],
    )?;
    desk.fails(&format!("{record} --count page-fault"), 2, &["page-faults"])?;
    desk.fails(&format!("{record} --generation gen31"), 2, &["gen31", "gen1"])
}

fn a_missing_or_foreign_file(desk: &Desk) -> Result<()> {
    desk.write("notes.txt", "not a recording at all")?;
    desk.write("future.clens", b"CLENS\r\n\x1a\x63\0\0\0")?;
    desk.fails("report missing.clens", 2, &["missing.clens", "check the name"])?;
    desk.fails("report notes.txt", 2, &["not a cachelens recording", "cachelens record"])?;
    desk.fails("flamegraph future.clens -o a.svg", 2, &["version 99", "upgrade"])
}

fn a_folder_is_reported_without_its_unreadable_files(desk: &Desk) -> Result<()> {
    desk.write("runs/empty.clens", "")?;
    desk.fails("report runs", 2, &["runs/empty.clens", "not a cachelens recording"])?;
    desk.write("runs/good.clens", std::fs::read(fixture("v1-nginx.clens"))?)?;
    let (folder, file) = (desk.json("report --json runs")?, desk.json("report --json runs/good.clens")?);
    assert!(folder["groups"] == file["groups"] && folder["unreadable"][0] == "runs/empty.clens");
    assert!(desk.run("report runs")?.contains("left out"));
    assert_eq!(desk.folded("runs")?.0, desk.folded("runs/good.clens")?.0);
    desk.fails("report runs/good.clens runs/empty.clens", 2, &["runs/empty.clens"])?;
    desk.fails("compare runs --by host", 2, &["runs/empty.clens"])
}

fn an_unwritable_output(desk: &Desk) -> Result<()> {
    desk.fails("record -o nowhere/a.clens -- /bin/true", 2, &["nowhere/a.clens", "folder"])?;
    desk.fails(
        &format!("report {} --html nowhere/a.html", fixture("v1-nginx.clens")),
        2,
        &["nowhere/a.html", "folder"],
    )
}

fn a_recording_is_never_overwritten_by_accident(desk: &Desk) -> Result<()> {
    let bytes = std::fs::read(fixture("v1-nginx.clens"))?;
    desk.write("a.clens", &bytes)?;
    desk.fails("record -o a.clens -- /bin/true", 2, &["--force"])?;
    let idle = Workload::build("requests")?.start(&["idle"])?;
    desk.fails(&format!("record --force -d 100ms -o a.clens -p {}", idle.pid()), 2, &["idle"])?;
    desk.fails("report a.clens --html a.clens", 2, &["would be lost"])?;
    assert!(std::fs::read(desk.path("a.clens"))? == bytes);
    Ok(())
}

fn sensitivity_asks_first(desk: &Desk) -> Result<()> {
    desk.fails("sensitivity -o a.clens -- /bin/true", 2, &["--yes"])
}
