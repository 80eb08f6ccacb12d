//! Generates the recordings of a simulated fleet, for tests and benchmarks. Each has the label `simulated`.

use crate::analysis::statistics::standard_normal;
use crate::model::{Histogram, Host, Meta, Recording, RouteId, RouteWindow, Setting, Window};
use fastrand::Rng;

pub const SLOW_VENDOR: &str = "simulated-c";
/// The number of data centres that the hosts are spread over. Each has its own load, routes and vendors.
const SITES: usize = 20;
/// Each route, with the CPU time of a request on an idle host.
const ROUTES: [(&str, f64); 4] = [("/api", 120e3), ("/static", 30e3), ("/ping", 8e3), ("/upload", 400e3)];
/// The length of a window, the interval that a recording keeps totals for. Three make the agent's default
/// recording of five minutes.
const WINDOW_NS: u64 = 100_000_000_000;

/// Makes a histogram of `requests` times, spread evenly from 0.5 to 1.5 times `mean_ns` in 20 jittered steps.
fn uniform_times(random: &mut Rng, requests: u64, mean_ns: f64) -> Histogram {
    let mut histogram = Histogram::default();
    for step in 0..20 {
        histogram.add_many(
            (mean_ns * (0.5 + (f64::from(step) + 0.4 + 0.2 * random.f64()) / 20.0)) as u64,
            requests / 20,
        );
    }
    histogram
}

/// Simulates five minutes of each host, with requests probed for 1% of that time. Requests on the hosts of
/// `SLOW_VENDOR` cost `vendor_slowdown` times as much.
///
/// The data has confounders that would mislead a naive search for outliers: load raises cost, and sites
/// differ in their load, their routes and their vendors.
pub fn fleet(hosts: usize, seed: u64, vendor_slowdown: f64) -> Vec<Recording> {
    let mut random = Rng::with_seed(seed);
    let sites: Vec<_> = (0..SITES)
        .map(|_| (0.25 + 0.45 * random.f64(), ROUTES.map(|_| 0.2 + random.f64()), 0.5 * random.f64()))
        .collect();
    let host = |number: usize| {
        let (load, route_weights, slow_vendor_share) = sites[number % SITES];
        let vendor = if random.f64() < slow_vendor_share {
            SLOW_VENDOR
        } else {
            ["simulated-a", "simulated-b"][random.usize(..2)]
        };
        let slowdown = if vendor == SLOW_VENDOR { vendor_slowdown } else { 1.0 };
        let cost_factor = slowdown * (0.015 * standard_normal(&mut random)).exp();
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
                let ns = idle_ns * cost_factor * (1.0 + 0.4 * utilisation);
                let cpu_ns = uniform_times(&mut random, requests, ns);
                RouteWindow {
                    requests,
                    wall_ns: uniform_times(&mut random, requests, 1e6 + ns / (1.0 - utilisation)),
                    cpu_ns,
                    ..RouteWindow::default()
                }
            };
            let routes = (0..).map(RouteId).zip(ROUTES.iter().zip(route_weights).map(route)).collect();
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
