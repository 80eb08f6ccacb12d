//! A made-up fleet, for tests and benchmarks. Each of its recordings has the label `simulated`.

use crate::analysis::statistics::standard_normal;
use crate::model::{Histogram, Host, Meta, Recording, RouteId, RouteWindow, Setting, Window};
use fastrand::Rng;

pub const SLOW_VENDOR: &str = "simulated-c";
const SITES: usize = 20;
/// Each route, with the CPU time of a request on an idle host.
const ROUTES: [(&str, f64); 4] = [("/api", 120e3), ("/static", 30e3), ("/ping", 8e3), ("/upload", 400e3)];
const WINDOW_NS: u64 = 100_000_000_000;

fn times(random: &mut Rng, requests: u64, mean_ns: f64) -> Histogram {
    let mut times = Histogram::default();
    for part in 0..20 {
        times.add_many(
            (mean_ns * (0.5 + (f64::from(part) + 0.4 + 0.2 * random.f64()) / 20.0)) as u64,
            requests / 20,
        );
    }
    times
}

/// Five minutes of each host, of which 1% was probed. One vendor's hosts cost `fault` times as much.
///
/// To mislead a naive search, load raises cost, and sites differ in their load, their routes and their vendors.
pub fn fleet(hosts: usize, seed: u64, fault: f64) -> Vec<Recording> {
    let mut random = Rng::with_seed(seed);
    let sites: Vec<_> = (0..SITES)
        .map(|_| (0.25 + 0.45 * random.f64(), ROUTES.map(|_| 0.2 + random.f64()), 0.5 * random.f64()))
        .collect();
    let host = |number: usize| {
        let (load, mix, slow_share) = sites[number % SITES];
        let vendor = if random.f64() < slow_share {
            SLOW_VENDOR
        } else {
            ["simulated-a", "simulated-b"][random.usize(..2)]
        };
        let slowdown = if vendor == SLOW_VENDOR { fault } else { 1.0 };
        let speed = slowdown * (0.015 * standard_normal(&mut random)).exp();
        let settings = [
            ("vendor", vendor),
            ("fabric_mhz", if slowdown > 1.0 { "1333" } else { "1467" }),
            ("memory_mhz", "1467"),
            ("bios", ["1.0", "1.1", "2.0"][random.usize(..3)]),
        ];
        let host = Host {
            name: format!("simulated-{number}"),
            cpu: "a simulated CPU".into(),
            kernel: ["6.6", "6.12"][random.usize(..2)].into(),
            generation: Some("genx".into()),
            settings: settings.map(|(name, value)| (name.into(), Setting::given(value))).into(),
            ..Host::default()
        };
        let window = |index| {
            let utilisation = (load * slowdown + 0.05 * standard_normal(&mut random)).clamp(0.05, 0.95);
            let route = |(&(_, idle_ns), share): (&(&str, f64), f64)| {
                let requests = 20 * (500.0 * share * utilisation / slowdown).ceil() as u64;
                let ns = idle_ns * speed * (1.0 + 0.4 * utilisation);
                let cpu_ns = times(&mut random, requests, ns);
                RouteWindow {
                    requests,
                    wall_ns: times(&mut random, requests, 1e6 + ns / (1.0 - utilisation)),
                    cpu_ns,
                    ..RouteWindow::default()
                }
            };
            let routes = (0..).map(RouteId).zip(ROUTES.iter().zip(mix).map(route)).collect();
            Window {
                start_ns: index * WINDOW_NS,
                duration_ns: WINDOW_NS,
                probed_ns: WINDOW_NS / 100,
                utilisation: Some(utilisation),
                routes,
                ..Window::default()
            }
        };
        let windows = (0..3).map(window).collect();
        let labels =
            [("simulated".into(), "true".into()), ("site".into(), format!("simulated-{}", number % SITES))]
                .into();
        let meta =
            Meta { host, labels, program: "simulated".into(), proxy: Some("nginx".into()), ..Meta::fresh() };
        Recording { meta, routes: ROUTES.map(|route| route.0.into()).into(), windows, ..Recording::default() }
    };
    (0..hosts).map(host).collect()
}
