//! A stripped NGINX, named afterwards by Debian's debuginfod.

use super::fetched;
use crate::support::{CACHELENS, Desk, Folded};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Setup};
use std::process::Command;

crate::scenarios! {
    it_names_a_stripped_nginx_with_its_source_lines: [Alone, Integrations, Root, Nginx, Namespaces, Go],
}

/// debuginfod listens on every address, so it and its client get a network namespace that has only loopback.
const WITH_SERVER: &str = r#"ip link set lo up
"$0" -F -p 8002 -d :memory: debug 2>debuginfod.log &
trap 'kill $!' EXIT
for _ in $(seq 300); do curl -s 127.0.0.1:8002/metrics | grep -q '^found_debuginfo_total.* [1-9]' && break; sleep 0.1; done
DEBUGINFOD_URLS=http://127.0.0.1:8002 DEBUGINFOD_CACHE_PATH=downloaded "$@""#;

fn it_names_a_stripped_nginx_with_its_source_lines(desk: &Desk) -> Result<()> {
    let (program, unstripped) = (fetched("nginx/gcc-O3"), fetched("nginx/sources/gcc-O3/nginx"));
    let setup = Setup {
        program: Some(program),
        has_static_modules: true,
        ..Setup::new(Kind::BareNginx, 1, Cpus::Last)
    };
    let server = setup.start()?;
    let load = Load::start(&server, &[("/ping", 4)], 60)?;
    desk.run(&format!("record -F 1999 -d 2s -p {} -o a.clens", server.pid()))?;
    drop((load, server));
    let stripped = desk.folded("a.clens")?;
    assert!(
        stripped.share("gcc-O3+0x") > 0.9 && stripped.weight("ngx_epoll_process_events") == 0.0,
        "{stripped:?}"
    );

    // As in Debian's own debug packages, dwz moves part of the DWARF to a second file, which has to be fetched too.
    let split = r#"mkdir debug; objcopy --only-keep-debug "$0" debug/nginx; cp debug/nginx other
        dwz -m debug/common -M /absent debug/nginx other"#;
    lab::output(Command::new("sh").current_dir(desk.path("")).args(["-ec", split]).arg(&unstripped))?;
    let mut symbolize = Command::new("unshare");
    symbolize
        .current_dir(desk.path(""))
        .args(["-n", "sh", "-ec", WITH_SERVER])
        .arg(fetched("debuginfod/usr/bin/debuginfod"));
    lab::output(symbolize.args([CACHELENS, "symbolize", "a.clens", "-o", "named.clens"]))?;
    let named = desk.folded("named.clens")?;
    assert_eq!((named.weight(""), desk.path("downloaded").read_dir()?.count()), (stripped.weight(""), 2));
    assert!(named.share("gcc-O3+0x") < 0.01, "{named:?}");
    assert!(
        named.share_under(&["main", "ngx_worker_process_cycle", "ngx_epoll_process_events"]) > 0.9,
        "{named:?}"
    );

    // The cache is enough from now on, and it is used only when the variable is set.
    let mut cached = desk.command("flamegraph a.clens -o cached.folded");
    lab::output(cached.env("DEBUGINFOD_URLS", format!("http://{}", lab::free_address()?)))?;
    assert_eq!(Folded::parse(&desk.read("cached.folded")?)?.0, named.0);
    assert_eq!(desk.folded("a.clens")?.0, stripped.0);
    assert_lines(desk)
}

/// Asserts that the hottest line of each of three functions is the one in NGINX's source that makes its dearest call.
fn assert_lines(desk: &Desk) -> Result<()> {
    desk.run("flamegraph named.clens -o a.pb.gz")?;
    let top = lab::output(
        Command::new("go").args(["tool", "pprof", "-top", "-lines", "-cum"]).arg(desk.path("a.pb.gz")),
    )?;
    for (function, call) in [
        ("ngx_writev", "writev("),
        ("ngx_unix_recv", "recv("),
        ("ngx_process_events_and_timers", "ngx_process_events("),
    ] {
        let row =
            top.lines().find(|row| row.contains(&format!(" {function} "))).with_context(|| top.clone())?;
        let place =
            row.split_whitespace().find(|word| word.contains(".c:")).and_then(|place| place.rsplit_once(':'));
        let (file, line) = place.with_context(|| row.to_owned())?;
        let source = std::fs::read_to_string(fetched("nginx/sources/nginx").join(file))?;
        let text = source.lines().nth(line.parse::<usize>()? - 1).unwrap_or_default();
        assert!(text.contains(call), "{row}: {text}");
    }
    Ok(())
}
