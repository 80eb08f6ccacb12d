//! Keeps the agent's running totals, and writes them in Prometheus's text format. A window, about a second of
//! a recording, is added at a time. Cardinality is bounded: routes are capped, containers are those
//! of one recording, and every other label takes its values from a fixed list.

mod curve;
mod exposition;

use super::printable;
use crate::analysis::{Counts, Sensitivity};
use crate::cost::metrics::RATIOS;
use crate::cost::{Failures, Ratios};
use crate::model::{
    Batch, EventUse, Loss, Meta, Quantity, RouteTotals, STREAM_ROUTE, Sample, Totals, Window,
};
use exposition::{Exposition, TimeHistogram};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// The label that all routes beyond the cap share.
const OVERFLOW_ROUTE: &str = "(other)";
/// The bucket bounds for a request's CPU time, as powers of two in nanoseconds: 4 µs to 268 ms. A power of
/// two is also a bucket bound of the recorded histograms, so the counts are exact.
const CPU_POWERS: RangeInclusive<u32> = 12..=28;
/// The bucket bounds for a request's latency, as powers of two in nanoseconds: 16 µs to 34 s.
const WALL_POWERS: RangeInclusive<u32> = 14..=35;

/// One route's running totals. They are floats, because a long-running agent could overflow a 64-bit sum of
/// nanoseconds.
#[derive(Default)]
struct Route {
    /// The requests that began while the probes were attached.
    begun: f64,
    /// The measured requests that failed, by the name of the kind of failure.
    failed: BTreeMap<String, f64>,
    /// The part of `cpu` that the probes themselves took.
    probe_ns: f64,
    cpu: TimeHistogram,
    wall: TimeHistogram,
    events: BTreeMap<String, EventSum>,
    /// The counter ratios, such as IPC, of the last window in which a request was timed.
    ratios: Option<Ratios>,
    last_seen: Option<Instant>,
}

#[derive(Default)]
struct EventSum {
    /// The events counted, without the probes' share.
    events: f64,
    requests: f64,
}

impl Route {
    fn add(&mut self, added: &RouteTotals, window: &Totals) {
        self.begun += added.requests_begun();
        let followed = added.times.requests as f64 + added.outlasted.requests as f64;
        for (kind, share) in added.failures().into_iter().flat_map(Failures::metrics) {
            // Until a request has ended it is not known whether statuses can be read.
            if added.times.requests > 0 || share > 0.0 {
                *self.failed.entry(kind).or_default() += (share * followed).round();
            }
        }
        self.probe_ns += added.times.probe_ns as f64;
        self.cpu.add(&added.times.cpu_ns);
        self.wall.add(&added.times.wall_ns);
        for (event, counter) in &added.counters {
            let sum = self.events.entry(event.clone()).or_default();
            sum.events += counter.net_sum();
            sum.requests += counter.counts.count() as f64;
        }
        self.ratios = window.mean_request(&[(1.0, added)]).map(|mean| mean.ratios).or(self.ratios.take());
    }
}

/// The agent's own state, which it exports beside the measurements.
#[derive(Default)]
pub struct Status {
    /// The number of processes being profiled.
    pub processes: usize,
    pub disk_bytes: u64,
    /// The number of recordings that are waiting to be sent, by their destination.
    pub unsent: BTreeMap<&'static str, usize>,
    /// The recordings that the disk cap removed before they were sent.
    pub dropped_unsent: u64,
    pub push_failures: u64,
}

#[derive(Default)]
pub struct Metrics {
    pub status: Status,
    /// What the miss curves of the latest recordings say, if they took any.
    pub sensitivity: Option<Sensitivity>,
    max_routes: usize,
    meta: Meta,
    /// The current recording's counts, for the check of its accounting.
    counts: Counts,
    routes: BTreeMap<String, Route>,
    losses: BTreeMap<Loss, u64>,
    dropped_samples: u64,
    /// The time for which the request probes were attached.
    probed_ns: f64,
    /// The profiled program's CPU time, without what cachelens added.
    target_ns: f64,
    overhead_ns: f64,
    startup_ns: f64,
}

impl Metrics {
    pub fn new(max_routes: usize) -> Metrics {
        Metrics { max_routes, ..Metrics::default() }
    }

    /// Adds a batch of the recording that has this metadata. `route_names` are indexed by its route ids.
    pub fn add_batch(&mut self, batch: &Batch, meta: &Meta, route_names: &[String], now: Instant) {
        if self.meta.id != meta.id {
            self.startup_ns += meta.startup_cpu_ns.unwrap_or(0) as f64;
            self.counts = Counts::default();
        }
        self.meta = meta.clone();
        let is_of_stream = |sample: &Sample| sample.route.is_some_and(|id| route_names[id] == STREAM_ROUTE);
        self.counts.has_streams |= batch.samples.iter().any(is_of_stream);
        batch.windows.iter().for_each(|window| self.add(window, route_names, now));
        // A route is retired when it loses its place to a dearer one. Its series end, to make room.
        for &route in &batch.retired_routes {
            self.routes.remove(&printable(&route_names[route]));
        }
    }

    fn add(&mut self, window: &Window, route_names: &[String], now: Instant) {
        let totals = Totals::of_windows(&self.meta, route_names, [window]);
        self.counts.add(window.witness, &totals);
        for (name, added) in &totals.routes {
            let name = printable(name);
            let named_routes = self.routes.len() - usize::from(self.routes.contains_key(OVERFLOW_ROUTE));
            let has_room = self.routes.contains_key(&name) || named_routes < self.max_routes;
            let route = self.routes.entry(if has_room { name } else { OVERFLOW_ROUTE.into() }).or_default();
            route.add(added, &totals);
            route.last_seen = Some(now);
        }
        totals.losses.iter().for_each(|(&loss, count)| *self.losses.entry(loss).or_default() += count);
        self.dropped_samples += totals.dropped_samples.values().sum::<u64>();
        self.probed_ns += totals.quantities.get_or_zero(Quantity::Probed);
        self.target_ns += totals.quantities.target_alone_ns().unwrap_or(0.0);
        self.overhead_ns += totals.quantities.overhead_ns().unwrap_or(0.0);
    }

    /// Drops the series of each route that has not been seen for `time`. If it returns, its counters start
    /// from zero.
    pub fn end_routes_quiet_for(&mut self, time: Duration, now: Instant) {
        self.routes.retain(|_, route| route.last_seen.is_some_and(|seen| now - seen < time));
    }

    pub fn text(&self) -> String {
        let mut out = Exposition::default();
        self.write_agent(&mut out);
        self.write_requests(&mut out);
        self.write_events(&mut out);
        self.sensitivity.iter().for_each(|found| curve::write(&mut out, found));
        out.text
    }

    fn write_agent(&self, out: &mut Exposition) {
        let Metrics { meta, status, .. } = self;
        let info_labels = [
            ("version", env!("CARGO_PKG_VERSION")),
            ("proxy", meta.proxy.as_deref().unwrap_or_default()),
            ("generation", meta.host.generation.as_deref().unwrap_or_default()),
        ];
        out.family("info", "What is being recorded.").sample(&info_labels, 1.0);
        out.family("target_processes", "The target's processes. It is 0 while the proxy is away.")
            .sample(&[], status.processes as f64);
        // The labels get a prefix, because Prometheus sets `pod` and the like from the agent's own container.
        out.family("target_container_info", "The containers that the target runs in.");
        for container in meta.containers.iter().filter(|_| status.processes > 0) {
            let names: Vec<_> = container
                .labels()
                .into_iter()
                .map(|(name, value)| (format!("target_{name}"), value))
                .collect();
            let labels = names.iter().map(|(name, value)| (name.as_str(), *value));
            out.sample(&Vec::from_iter(labels.chain([("target_container_id", container.id.as_str())])), 1.0);
        }
        out.family("losses_total", "Lost data, by kind.");
        self.losses.iter().for_each(|(loss, &count)| out.sample(&[("kind", &loss.name())], count as f64));
        out.family("dropped_samples_total", "Samples that did not fit the ring buffer.")
            .sample(&[], self.dropped_samples as f64);
        out.family("target_cpu_seconds_total", "The target's CPU time, without what cachelens added.")
            .sample(&[], self.target_ns / 1e9);
        out.family(
            "overhead_seconds_total",
            "The CPU time that cachelens cost, in itself and in the target.",
        )
        .sample(&[], self.overhead_ns / 1e9);
        let help = "The CPU time that starting each recording took, which is outside the budget.";
        out.family("startup_seconds_total", help).sample(&[], self.startup_ns / 1e9);
        out.family("budget_ratio", "The most that overhead may be, over the target's CPU time.");
        meta.budget.iter().for_each(|budget| out.sample(&[], budget.share));
        out.family("disk_bytes", "The size of the recordings that are kept.")
            .sample(&[], status.disk_bytes as f64);
        out.family(
            "unsent_recordings",
            "Recordings that wait for ClickHouse, plus those that wait for the collector.",
        )
        .sample(&[], status.unsent.values().sum::<usize>() as f64);
        out.family("dropped_recordings_total", "Recordings that the disk cap removed before they were sent.")
            .sample(&[], status.dropped_unsent as f64);
        out.family("push_failures_total", "Tries at sending that failed.")
            .sample(&[], status.push_failures as f64);
    }

    fn write_requests(&self, out: &mut Exposition) {
        let routes = &self.routes;
        out.family("routes", "Routes with series of their own.").sample(&[], routes.len() as f64);
        let help = "The checks of its counts that the current recording fails. Above 0, the figures by route are unreliable.";
        out.family("accounting_discrepancies", help);
        if let Some(found) = self.counts.discrepancies().filter(|_| self.meta.proxy.is_some()) {
            out.sample(&[], found.len() as f64);
        }
        out.family("probed_seconds_total", "The time for which requests were probed.")
            .sample(&[], self.probed_ns / 1e9);
        let help = "Requests that began while the probes were in. Over probed_seconds_total, it is the proxy's rate.";
        out.family("requests_total", help);
        routes.iter().for_each(|(name, route)| out.sample(&[("route", name)], route.begun));
        out.family("failed_requests_total", "Measured requests that got a 4xx or 5xx status, or no answer.");
        for (name, route) in routes {
            route
                .failed
                .iter()
                .for_each(|(kind, &count)| out.sample(&[("route", name), ("kind", kind)], count));
        }
        out.family("request_probe_seconds_total", "The probes' part of request_cpu_seconds_sum.");
        routes.iter().for_each(|(name, route)| out.sample(&[("route", name)], route.probe_ns / 1e9));
        out.family_of_type(
            "request_cpu_seconds",
            "The CPU time of a measured request, probes included.",
            "histogram",
        );
        routes.iter().for_each(|(name, route)| out.histogram(name, &route.cpu, CPU_POWERS));
        let help = "The time from a measured request's start to its end.";
        out.family_of_type("request_duration_seconds", help, "histogram");
        routes.iter().for_each(|(name, route)| out.histogram(name, &route.wall, WALL_POWERS));
    }

    fn write_events(&self, out: &mut Exposition) {
        let events = &self.meta.events;
        out.family("event_available", "Whether this host can count the event.");
        for event in events.iter().filter(|event| event.usage == EventUse::Counted) {
            let labels =
                [("event", event.name.as_str()), ("source", event.source.as_deref().unwrap_or_default())];
            out.sample(&labels, f64::from(event.unavailable.is_none()));
        }
        let is_available =
            |name: &String| events.iter().any(|event| event.name == *name && event.unavailable.is_none());
        let write_sums = |out: &mut Exposition, value: fn(&EventSum) -> f64| {
            for (name, route) in &self.routes {
                for (event, sum) in route.events.iter().filter(|(event, _)| is_available(event)) {
                    out.sample(&[("route", name), ("event", event)], value(sum));
                }
            }
        };
        let help = "Each counter's events in measured requests, without the probes' part.";
        write_sums(out.family("request_events_total", help), |sum| sum.events);
        write_sums(
            out.family("event_requests_total", "The requests that request_events_total is over."),
            |sum| sum.requests,
        );

        out.family(
            "request_events_ratio",
            "Ratios of the counters, such as ipc, in the route's latest measured window.",
        );
        for (name, route) in &self.routes {
            for metric in RATIOS {
                if let Some(value) = route.ratios.as_ref().and_then(|ratios| ratios.get(metric)) {
                    out.sample(&[("route", name), ("metric", metric.name)], value);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Histogram, RouteId, RouteWindow, Statuses, Witness};

    #[test]
    fn failures_are_counted_and_unread_statuses_have_no_series() {
        let statuses = Statuses { read: 10, server_errors: 3, ..Statuses::default() };
        let routes = [statuses, Statuses::default()].map(|statuses| RouteWindow {
            requests: 10,
            statuses,
            ..RouteWindow::default()
        });
        let window = Window { routes: (0..).map(RouteId).zip(routes).collect(), ..Window::default() };
        let mut metrics = Metrics::new(2);
        metrics.add(&window, &["/read".into(), "/unread".into()], Instant::now());
        let text = metrics.text();
        assert!(text.contains(r#"failed_requests_total{route="/read",kind="errors_5xx"} 3"#), "{text}");
        assert!(!text.contains(r#"{route="/unread",kind="errors"#), "{text}");
    }

    #[test]
    fn missed_requests_add_up_to_a_discrepancy_until_the_next_recording() {
        let window = Window {
            routes: [(RouteId(0), RouteWindow { requests: 10, ..RouteWindow::default() })].into(),
            witness: Some(Witness { request_lines: 30, ..Witness::default() }),
            ..Window::default()
        };
        let (batch, mut metrics) = (Batch { windows: vec![window], ..Batch::default() }, Metrics::new(1));
        let found = [("first", Some("any")), ("first", Some("any")), ("next", Some("any")), ("next", None)]
            .map(|(id, proxy)| {
                let meta = Meta { id: id.into(), proxy: proxy.map(Into::into), ..Meta::default() };
                metrics.add_batch(&batch, &meta, &["/a".into()], Instant::now());
                let text = metrics.text();
                text.lines()
                    .find_map(|line| line.strip_prefix("cachelens_accounting_discrepancies ")?.parse().ok())
            });
        assert_eq!(found, [Some(0), Some(1), Some(0), None::<u32>]);
    }

    #[test]
    fn a_quiet_route_gives_up_its_series_to_a_new_one() {
        let routes = [(RouteId(0), RouteWindow { requests: 1, ..RouteWindow::default() })].into();
        let (window, start, mut metrics) =
            (Window { routes, ..Window::default() }, Instant::now(), Metrics::new(2));
        let mut routes_after = |name: &str, minute: u64| {
            let now = start + Duration::from_secs(60 * minute);
            metrics.end_routes_quiet_for(Duration::from_secs(600), now);
            metrics.add(&window, &[name.into()], now);
            Vec::from_iter(metrics.routes.keys().cloned()).join(" ")
        };
        let seen = [("/old", 0), ("/busy", 1), ("/new", 2), ("/busy", 9), ("/new", 13)];
        let expected = ["/old", "/busy /old", "(other) /busy /old", "(other) /busy /old", "/busy /new"];
        assert_eq!(seen.map(|(name, minute)| routes_after(name, minute)), expected);
    }

    #[test]
    fn routes_stay_bounded_from_one_recording_to_the_next_and_stay_text() {
        let cpu_ns: Histogram = [4095, 4096].into_iter().collect();
        let window = Window {
            routes: [(RouteId(0), RouteWindow { requests: 2, cpu_ns, ..RouteWindow::default() })].into(),
            ..Window::default()
        };
        let mut metrics = Metrics::new(1);
        ["/a\"\\\n", "/b", "/c"]
            .iter()
            .for_each(|name| metrics.add(&window, &[name.to_string()], Instant::now()));
        let text = metrics.text();
        for line in [
            r#"cachelens_request_cpu_seconds_bucket{route="/a\"\\\\n",le="0.000004096"} 1"#,
            r#"cachelens_requests_total{route="(other)"} 4"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{text}");
        }
    }
}
