//! A client that sends 1,000 requests a second on schedule, whether or not the earlier ones have been answered.

use anyhow::Result;
use lab::Recorder;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

const REQUEST_GAP: Duration = Duration::from_millis(1);
/// The lab's NGINX takes 1,000 connections, and each request in flight uses two.
const MAX_CONNECTIONS: usize = 400;

/// Sends requests until the recording ends. Returns the latency of each that was answered, to within one gap.
pub fn run_during(address: SocketAddr, recorder: Recorder) -> Result<Vec<Duration>> {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let client = scope.spawn(|| send_on_schedule(address, &is_done));
        let recorded = recorder.finish();
        is_done.store(true, SeqCst);
        recorded.and(client.join().expect("it does not panic"))
    })
}

/// Sends each request on time, on an idle connection or else a new one. One in 25 is for `/static`.
fn send_on_schedule(address: SocketAddr, is_done: &AtomicBool) -> Result<Vec<Duration>> {
    let (start, mut waiting) = (Instant::now(), Vec::<(TcpStream, Instant)>::new());
    let (mut response, mut latencies) = (vec![0; 1 << 16], Vec::new());
    for number in (0..).take_while(|_| !is_done.load(SeqCst)) {
        std::thread::sleep((REQUEST_GAP * number).saturating_sub(start.elapsed()));
        let mut answered = None;
        waiting.retain_mut(|(connection, sent)| match connection.read(&mut response) {
            Ok(1..) => {
                latencies.push(sent.elapsed());
                answered = connection.try_clone().ok();
                false
            }
            Ok(0) => false,
            Err(_) => true,
        });
        if waiting.len() < MAX_CONNECTIONS {
            let mut connection = answered.map_or_else(|| TcpStream::connect(address), Ok)?;
            let path = if number % 25 == 0 { "/static" } else { "/api" };
            // After an error the proxy may have closed the connection, which loses this one request.
            let _ = connection
                .write_all(format!("GET {path} HTTP/1.1\r\nHost: zone1.example\r\n\r\n").as_bytes());
            connection.set_nonblocking(true)?;
            waiting.push((connection, Instant::now()));
        }
    }
    Ok(latencies)
}
