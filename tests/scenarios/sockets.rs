//! Following NGINX's requests at its socket calls, in the cases where no such call says what happened.

use crate::support::{Desk, counts, number, route};
use crate::traffic::{exact_over_tls_and_http2, secure};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};
use std::io::{Read, Write};
use std::net::TcpStream;

crate::scenarios! {
    a_kept_alive_request_causes_no_trap: [Alone, Root, Nginx, SocketHooks, Speed],
    both_ways_agree_on_odd_requests: [Root, Nginx, SocketHooks],
    uprobes_are_exact_too: [Root, Nginx, H2load, SocketHooks],
}

fn a_kept_alive_request_causes_no_trap(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/ping", 8), ("/api", 2)], 120)?;
    for (flags, accounting) in [("", "sockets"), ("--uprobes", "uprobes")] {
        desk.run(&format!(
            "record --budget off -F 1999 -d 1s {flags} -p {} --force -o a.clens",
            server.pid()
        ))?;
        assert_eq!(desk.report("a.clens")?["accounting"], accounting);
        assert_eq!(desk.folded("a.clens")?.weight("int3") > 0.0, accounting == "uprobes");
    }
    Ok(())
}

/// Sends ten requests at once on each of four connections, so that the worker takes them in turns.
fn pipeline(server: &Server, path: &str) -> Result<()> {
    let request = |more: &str| format!("GET {path} HTTP/1.1\r\nHost: zone1.example\r\n{more}\r\n");
    let mut streams = (0..4).map(|_| TcpStream::connect(server.address)).collect::<Result<Vec<_>, _>>()?;
    for stream in &mut streams {
        stream.write_all((request("").repeat(9) + &request("Connection: close\r\n")).as_bytes())?;
    }
    Ok(streams.iter_mut().try_for_each(|stream| stream.read_to_end(&mut Vec::new()).map(drop))?)
}

fn both_ways_agree_on_odd_requests(desk: &Desk) -> Result<()> {
    let mut server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let more =
        "location = /dropped { return 444; } location /old { rewrite ^ /ping last; } location = /ping {";
    server
        .reload(|http| http.replace("reuseport", "reuseport deferred").replace("location = /ping {", more))?;
    for flags in ["", "--uprobes"] {
        let report = desk.watch(&server.pid(), flags, || {
            for path in
                ["/ping", "/p%69ng", "//ping", "/api/../ping", "/old/a%20b", "/old?to=/ping", "/broken"]
            {
                lab::get(server.address, "zone1.example", path)?;
            }
            (0..3).for_each(|_| drop(lab::get(server.address, "zone1.example", "/dropped")));
            ["/faults", "/static"].into_iter().try_for_each(|path| pipeline(&server, path))
        })?;
        let expected =
            [("/broken", 1), ("/dropped", 3), ("/faults", 40), ("/old", 2), ("/ping", 4), ("/static", 40)];
        assert_eq!(counts(&report), expected, "{flags}");
        let share = |name, failure: &str| route(&report, name).map(|found| number(&found[failure]));
        assert_eq!([share("/dropped", "unanswered")?, share("/broken", "errors_5xx")?], [1.0; 2], "{flags}");
        assert_eq!(share("/static", "unanswered")?, 0.0, "{flags}");
    }
    Ok(())
}

/// Older kernels have only uprobes, which this machine would otherwise not try on NGINX.
fn uprobes_are_exact_too(desk: &Desk) -> Result<()> {
    exact_over_tls_and_http2(desk, secure(Kind::Fl1), "--uprobes", "nginx")
}
