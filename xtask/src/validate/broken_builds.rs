//! Checks that the gate passes no broken build of NGINX. Each is recorded in the default mode, under an open
//! loop of 1,000 requests a second, and its policy is one that a build can pass against itself.

use super::{Bench, open_loop};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Recorder, Server};
use serde_json::Value;
use std::path::Path;

const RUNS: usize = 3;

const POLICY: &str = "
rule = [
    { metric = 'cpu_ns', max = '+100%' },
    { metric = 'errors_4xx', max = '+10%', ignore_below = '0.1%' },
    { metric = 'errors_5xx', max = '+10%', ignore_below = '0.1%' },
    { metric = 'unanswered', max = '+10%', ignore_below = '0.1%' },
]";

/// Each build's name, and the Lua that it runs before it serves a request.
const BROKEN: [(&str, &str); 5] = [
    ("500 to 80%", "if math.random() < 0.8 then ngx.exit(500) end"),
    ("502 to 30%", "if math.random() < 0.3 then ngx.exit(502) end"),
    ("404 on one route", "if ngx.var.uri == '/static' then ngx.exit(404) end"),
    ("no answer to 3%", "if math.random() < 0.03 then ngx.sleep(600) end"),
    ("no answer on one route", "if ngx.var.uri == '/static' then ngx.sleep(600) end"),
];
const SILENT: &str = "ngx.sleep(600)";

fn record(bench: &Bench, lua: &str, label: &str, file: &Path) -> Result<()> {
    let mut server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    server
        .reload(|http| http.replace("access_by_lua_block {", &format!("access_by_lua_block {{ {lua}\n")))?;
    let flags = ["record", "-d", "5s", "--label", &format!("build={label}"), "-p", &server.pid()];
    std::fs::create_dir_all(file.parent().context("no folder")?)?;
    open_loop::run_during(server.address, Recorder::start(&mut bench.product.capture(&flags, file))?)
        .map(drop)
}

pub fn verdict(bench: &Bench, dir: &Path, sides: &[&str]) -> Result<String> {
    let mut compare = bench.product.as_user(&["compare", "--json", "--policy", "policy.toml"]);
    let printed = compare.args(sides).current_dir(dir).output()?.stdout;
    let found: Value = serde_json::from_slice(&printed).context("compare gave no JSON")?;
    Ok(found["verdict"].as_str().context("no verdict")?.into())
}

pub fn check(bench: &mut Bench) -> Result<()> {
    let dir = bench.dir.join("broken-builds");
    let run_file = |build: &str, run: usize| dir.join(build).join(format!("{run}.clens"));
    let dearer = "local stop = os.clock() + 3e-4 while os.clock() < stop do end";
    let others = [("old", ""), ("itself", ""), ("new", dearer)];
    for run in 0..RUNS {
        for (build, lua) in others.into_iter().chain(BROKEN) {
            record(bench, lua, build, &run_file(build, run))?;
        }
        let whole = std::fs::read(run_file("itself", run))?;
        for (build, bytes) in [("one silent run", &whole[..]), ("cut files", &whole[..whole.len() - 100])] {
            std::fs::create_dir_all(dir.join(build))?;
            std::fs::write(run_file(build, run), bytes)?;
        }
    }
    record(bench, SILENT, "silent", &run_file("one silent run", 0))?;
    std::fs::write(dir.join("policy.toml"), POLICY)?;

    let failing = BROKEN.into_iter().map(|(build, _)| (build, "fail"));
    let expected = [("itself", "pass"), ("one silent run", "fail"), ("cut files", "inconclusive")];
    for (build, wanted) in failing.chain(expected) {
        let found = verdict(bench, &dir, &["--baseline", "old", "--candidate", build])?;
        bench.verdicts.mostly(&format!("{build}: {found}"), [found == wanted]);
    }
    let found = verdict(bench, &dir, &["--by", "build", "new", "old"])?;
    bench.verdicts.mostly(&format!("a dearer `new` that comes before `old`: {found}"), [found != "pass"]);
    Ok(())
}
