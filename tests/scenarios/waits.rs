//! What requests wait for: their worker, a timer, an upstream peer, their client, or a blocking call.

use crate::support::{Desk, find, number, route};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Server};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

crate::scenarios! {
    time_in_the_sockets_queue_is_counted: [Alone, Root, Pingora],
    each_cause_of_blocking_has_its_name: [Alone, Root, Nginx, SocketHooks],
    the_slow_one_of_two_peers_is_named: [Alone, Root, Nginx, SocketHooks, Speed],
}

fn send(stream: &mut TcpStream, path: &str) -> Result<()> {
    Ok(stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: zone1.example\r\n\r\n").as_bytes())?)
}

/// The pause is longer than a delayed acknowledgement takes, which refreshes the socket's fine timestamp.
fn time_in_the_sockets_queue_is_counted(desk: &Desk) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(150);
    for (kind, flags) in [(Kind::Fl1, ""), (Kind::Fl1, "--uprobes"), (Kind::Fl2, "")] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let worker = *server.process.family().last().context("no worker")?;
        // SAFETY: the call takes no pointer, and the process is the lab's own.
        let signal = |signal| unsafe { libc::kill(worker as i32, signal) };
        let mut client_ns = 0.0;
        let report = desk.watch(&server.pid(), flags, || {
            let mut stream = TcpStream::connect(server.address)?;
            // An exchange or two makes the kernel delay its acknowledgements on this connection.
            for _ in 0..3 {
                send(&mut stream, "/api")?;
                std::thread::sleep(Duration::from_millis(20) * lab::slowness());
                _ = stream.read(&mut [0; 1 << 16])?;
            }
            signal(libc::SIGSTOP);
            std::thread::sleep(Duration::from_millis(20));
            let sent = Instant::now();
            send(&mut stream, "/ping")?;
            std::thread::sleep(PAUSE);
            signal(libc::SIGCONT);
            _ = stream.read(&mut [0; 1 << 16])?;
            client_ns = sent.elapsed().as_nanos() as f64;
            Ok(())
        })?;
        let ping = route(&report, "/ping")?;
        // A coarse timestamp is off by a timer tick at most, which is 10 ms on the coarsest kernel.
        let possible = PAUSE.as_nanos() as f64 - 10e6..client_ns + 10e6;
        assert!(possible.contains(&number(&ping["queue_ns"])), "{kind:?} {flags}: {ping}");
        let parts = number(&ping["queue_ns"]) + number(&ping["wall_ns"]["mean"]);
        assert_eq!(number(&ping["client_ns"]["mean"]), parts);
    }
    Ok(())
}

/// Sends requests that block on a timer, on the origin, in a call and on their client.
pub fn wait_for_each_cause(server: &Server) -> Result<()> {
    for path in ["/faults", "/wait", "/block"].repeat(3) {
        lab::get(server.address, "zone1.example", path)?;
    }
    let mut stream = TcpStream::connect(server.address)?;
    let head =
        "POST /large HTTP/1.1\r\nHost: zone1.example\r\nConnection: close\r\nContent-Length: 1\r\n\r\n";
    stream.write_all(head.as_bytes())?;
    std::thread::sleep(Duration::from_millis(500) * lab::slowness());
    stream.write_all(b"x")?;
    Ok(stream.read_to_end(&mut Vec::new()).map(drop)?)
}

pub fn assert_causes(report: &Value) -> Result<()> {
    for (name, cause) in
        [("/faults", "timer"), ("/wait", "upstream"), ("/block", "blocking-call"), ("/large", "client")]
    {
        let shares = &route(report, name)?["blocked_on"];
        assert!(number(&shares[cause]) > 0.5, "{name}: {shares}");
    }
    Ok(())
}

fn each_cause_of_blocking_has_its_name(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    assert_causes(&desk.watch(&server.pid(), "", || wait_for_each_cause(&server))?)
}

/// Answers each of `requests` connections after a pause.
fn answer_slowly(listener: TcpListener, requests: usize) -> Result<()> {
    for stream in listener.incoming().take(requests) {
        let mut stream = stream?;
        BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .for_each(drop);
        std::thread::sleep(Duration::from_millis(25));
        stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")?;
    }
    Ok(())
}

fn the_slow_one_of_two_peers_is_named(desk: &Desk) -> Result<()> {
    const REQUESTS_FOR_EACH: usize = 20;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let slow = listener.local_addr()?.to_string();
    let mut server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    server.reload(|http| http.replace("upstream origin {", &format!("upstream origin {{ server {slow};")))?;
    std::thread::spawn(move || answer_slowly(listener, REQUESTS_FOR_EACH));
    let report = desk.watch(&server.pid(), "", || {
        (0..2 * REQUESTS_FOR_EACH)
            .try_for_each(|_| lab::get(server.address, "zone1.example", "/api").map(drop))
    })?;
    let peer = find(&report["peers"], "peer", &slow)?;
    assert!(peer["answers"] == REQUESTS_FOR_EACH && number(&peer["first_byte_ns"]) > 24e6, "{peer}");
    let said = desk.run("report a.clens")?.replace('\n', " ");
    assert!(
        said.contains(&format!("The upstream peer {slow} takes")) && said.contains("to begin an answer"),
        "{said}"
    );
    Ok(())
}
