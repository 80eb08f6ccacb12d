//! Serves the agent's Prometheus metrics with a minimal HTTP server, which answers only `GET /metrics`.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// The time allowed for a whole request and response. Clients are served one at a time, to bound what they
/// can cost the agent, so this is the longest that a stalled client delays the next. It is well under
/// Prometheus's default scrape timeout of 10 s.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(3);

pub fn serve_forever(listener: TcpListener, metrics: impl Fn() -> String) {
    for stream in listener.incoming() {
        if stream.and_then(|stream| answer(stream, &metrics)).is_err() {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn answer(mut stream: TcpStream, metrics: impl Fn() -> String) -> io::Result<()> {
    let (mut buffer, mut filled, deadline) = ([0; 8192], 0, Instant::now() + EXCHANGE_TIMEOUT);
    // Setting a socket timeout of zero is an error, which ends the exchange once the deadline has passed.
    let time_left = || Some(deadline.saturating_duration_since(Instant::now()));
    let (status, body) = loop {
        stream.set_read_timeout(time_left())?;
        let bytes_read = stream.read(&mut buffer[filled..])?;
        filled += bytes_read;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match (
            request.parse(&buffer[..filled]),
            request.method,
            request.path.and_then(|path| path.split('?').next()),
        ) {
            (Ok(httparse::Status::Partial), ..) if bytes_read > 0 => {}
            (Ok(httparse::Status::Complete(_)), Some("GET"), Some("/metrics")) => {
                break ("200 OK", metrics());
            }
            (Ok(httparse::Status::Complete(_)), ..) => break ("404 Not Found", "Try GET /metrics.\n".into()),
            _ => break ("400 Bad Request", String::new()),
        }
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    (head + &body)
        .as_bytes()
        .chunks(16 << 10)
        .try_for_each(|piece| stream.set_write_timeout(time_left()).and_then(|()| stream.write_all(piece)))
}
