//! Runs the commands that the manual shows, in the order of its pages, on the lab.

use crate::support::{CACHELENS, Desk};
use anyhow::{Result, ensure};
use lab::{Cpus, Kind, Load, Server, Shard, repository};
use std::path::{Path, PathBuf};
use std::process::Command;

crate::scenarios! {
    its_commands_run: [Root, Nginx, Realtime, ClickHouse],
    its_tutorial_runs_and_shows_what_it_says: [Alone, Root, Nginx, Curl, TwoCpus, Watchpoints],
    its_links_lead_somewhere: [],
}

const TUTORIAL: &str = "docs/tutorial.md";
/// These build or install, which `cargo xtask integrations` checks.
const NOT_RUN: [&str; 7] =
    ["cargo ", "podman ", "kubectl ", "sudo install ", "sudo dpkg ", "sudo systemctl ", "sudoedit "];
/// What a small host with no PMU, or an experiment of a few seconds, may rightly answer.
const EXCUSES: [&str; 3] = ["no hardware PMU", "gen13 has 192 cores", "no function clearly gained"];

fn pages() -> Result<Vec<PathBuf>> {
    let mut pages: Vec<_> =
        repository().join("docs").read_dir()?.flatten().map(|entry| entry.path()).collect();
    pages.retain(|page| page.extension().is_some_and(|ending| ending == "md"));
    pages.sort();
    Ok([vec![repository().join("README.md")], pages].concat())
}

/// The commands in a page's `sh` blocks, one to a line.
fn commands(page: &Path) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(page)?.replace("\\\n", "");
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let is_run = |line: &&str| NOT_RUN.iter().all(|start| !line.starts_with(start));
    Ok(blocks.flat_map(str::lines).filter(is_run).map(Into::into).collect())
}

/// The tutorial's commands depend on each other, so they run in one shell, with only their durations cut.
fn its_tutorial_runs_and_shows_what_it_says(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    std::os::unix::fs::symlink(repository().join("tests"), desk.path("tests"))?;
    let script = commands(&repository().join(TUTORIAL))?
        .join("\n")
        .replace("-d 10s", "-d 2s")
        .replace("-d 60s", "-d 4s");
    let prelude = format!(
        r#"sudo() {{ "$@"; }}
        cachelens() {{ {CACHELENS} "$@"; }}
        trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"#
    );
    let mut shell = Command::new("bash");
    shell.current_dir(desk.path("")).args(["-ec", &format!("{prelude}\n{script}")]);
    shell.env("FL1", format!("http://{}", server.address)).env("FL1_PID", server.pid());
    let said = lab::output(&mut shell)?;
    for words in ["of its CPU time on /api", "/api got dearer", "sign_request", "a regex"] {
        assert!(said.contains(words), "{words}: {said}");
    }
    assert!(desk.read("change.svg")?.contains("[new]") && desk.read("report.html")?.contains("digest"));
    Ok(())
}

fn its_commands_run(desk: &Desk) -> Result<()> {
    let (server, shards) = (Server::start(Kind::Fl1, 1, Cpus::Last)?, Shard::cluster(2)?);
    let _load = Load::start(&server, &[("/api", 4), ("/static", 1)], 600)?;
    std::os::unix::fs::symlink(repository().join("examples"), desk.path("examples"))?;
    // The prelude shortens the commands and aims them only at the lab. Each may use the files that earlier
    // ones made.
    let prelude = format!(
        r#"sudo() {{ "$@"; }}
        cachelens() {{
            case "$1 $2" in
            agent*) timeout --preserve-status -s INT 3 {CACHELENS} "$@" --listen 127.0.0.1:0;;
            top*|record*) {CACHELENS} "$@" -d 1s;;
            sensitivity*) {CACHELENS} "$@" -d 6s --yes;;
            "host --measure"|"doctor --self-test") {CACHELENS} "$@" --yes;;
            *) {CACHELENS} "$@";;
            esac
        }}"#
    );
    let mut ran = 0;
    for page in pages()?.into_iter().filter(|page| !page.ends_with(TUTORIAL)) {
        for line in commands(&page)? {
            let line = (line
                .replace("--name nginx", &format!("-p {}", server.pid()))
                .replace("-p 1234", &format!("-p {}", server.pid()))
                .replace(" -d 30s", "")
                .replace("/var/lib/cachelens", "kept"))
            .replace("https://ch1.example:8443", &shards[0].url())
            .replace("https://ch2.example:8443", &shards[1].url())
            .replace("--cluster edge", "--cluster lab");
            ensure!(
                !line.contains("://") || !line.contains(".example"),
                "{line} names a server that is not the lab's"
            );
            let done = Command::new("bash")
                .current_dir(desk.path(""))
                .args(["-ec", &format!("{prelude}\n{line}")])
                .output()?;
            let said = String::from_utf8_lossy(&done.stderr);
            let has_verdict = line.contains("--policy") && matches!(done.status.code(), Some(1 | 3));
            let is_excused = said
                .lines()
                .any(|line| line.starts_with("error:") && EXCUSES.iter().any(|excuse| line.contains(excuse)));
            ensure!(done.status.success() || has_verdict || is_excused, "{}: {line}\n{said}", page.display());
            ran += 1;
        }
    }
    eprint!("({ran} commands) ");
    ensure!(ran > 30);
    Ok(())
}

fn its_links_lead_somewhere(_: &Desk) -> Result<()> {
    for page in pages()? {
        for link in std::fs::read_to_string(&page)?
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split([')', '#']).next())
        {
            ensure!(link.is_empty() || page.with_file_name(link).exists(), "{}: {link}", page.display());
        }
    }
    Ok(())
}
