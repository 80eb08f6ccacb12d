//! Running totals, in Prometheus's text format. No label has more values than the routes' cap or a fixed list.

use super::printable;
use crate::model::{EventUse, Histogram, Loss, Meta, Window};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::RangeInclusive;

const OTHER: &str = "(other)";
/// The buckets' bounds, as powers of two in nanoseconds. Each is a bound of our own histograms too.
const CPU_POWERS: RangeInclusive<u32> = 12..=28;
const WALL_POWERS: RangeInclusive<u32> = 14..=35;

#[derive(Default)]
struct Route {
    counted: f64,
    probe_ns: f64,
    cpu: Times,
    wall: Times,
    /// By event: the sum without the probes' share, and the requests in it.
    events: BTreeMap<String, (f64, f64)>,
}

/// Counts by the power of two below, and a sum that outlasts 64 bits.
#[derive(Default)]
struct Times(BTreeMap<u32, u64>, f64);

impl Times {
    fn add(&mut self, more: &Histogram) {
        more.buckets()
            .for_each(|(ns, count)| *self.0.entry((ns as u64).max(1).ilog2()).or_default() += count);
        self.1 += more.sum() as f64;
    }
}

/// What the agent knows beside its windows.
#[derive(Default)]
pub struct Status {
    pub processes: usize,
    pub disk_bytes: u64,
    pub unsent: usize,
    pub dropped_unsent: u64,
    pub push_failures: u64,
}

#[derive(Default)]
pub struct Metrics {
    pub status: Status,
    most_routes: usize,
    meta: Meta,
    routes: BTreeMap<String, Route>,
    losses: BTreeMap<Loss, u64>,
    dropped_samples: u64,
    probed_ns: f64,
    target_ns: f64,
    overhead_ns: f64,
    startup_ns: f64,
}

/// Each row is its labels and its value.
type Rows<'m> = Vec<(Vec<(&'m str, String)>, f64)>;

fn write_rows(text: &mut String, name: &str, rows: Rows) {
    for (labels, value) in rows {
        let pairs: Vec<_> = labels
            .iter()
            .map(|(name, value)| {
                format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\""))
            })
            .collect();
        let labels = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(text, "cachelens_{name}{labels} {value}");
    }
}

impl Metrics {
    pub fn new(most_routes: usize) -> Metrics {
        Metrics { most_routes, ..Metrics::default() }
    }

    pub fn describe(&mut self, meta: &Meta) {
        if self.meta.id != meta.id {
            self.startup_ns += meta.startup_cpu_ns.unwrap_or(0) as f64;
        }
        self.meta = meta.clone();
    }

    /// `names` are the routes of the recording that was last described.
    pub fn add(&mut self, window: &Window, names: &[String]) {
        let late = window.unfinished.iter().map(|(&route, late)| (route, late.requests as f64, None));
        for (index, counted, costs) in
            window.routes.iter().map(|(&route, costs)| (route, costs.counted(), Some(costs))).chain(late)
        {
            let name = printable(&names[index as usize]);
            let has_room = self.routes.contains_key(&name)
                || self.routes.len() - usize::from(self.routes.contains_key(OTHER)) < self.most_routes;
            let route = self.routes.entry(if has_room { name } else { OTHER.into() }).or_default();
            route.counted += counted;
            let Some(costs) = costs else { continue };
            route.probe_ns += costs.probe_ns as f64;
            route.cpu.add(&costs.cpu_ns);
            route.wall.add(&costs.wall_ns);
            for (event, counts) in
                costs.counters.iter().map(|(&event, counts)| (&self.meta.events[event as usize], counts))
            {
                let (sums, count) =
                    (route.events.entry(event.name.clone()).or_default(), counts.count() as f64);
                let caused = event.per_probe_hit.unwrap_or(0.0) * self.meta.hits_each(costs) * count;
                *sums = (sums.0 + (counts.sum() as f64 - caused).max(0.0), sums.1 + count);
            }
        }
        window.losses.iter().for_each(|(&loss, count)| *self.losses.entry(loss).or_default() += count);
        self.dropped_samples += window.dropped_samples.values().sum::<u64>();
        let (indirect, in_target) =
            (window.indirect.unwrap_or_default(), window.probe_ns + window.sampling_ns);
        self.probed_ns += window.probed_ns as f64;
        self.target_ns += window.target_cpu_ns.unwrap_or(0).saturating_sub(in_target) as f64;
        self.overhead_ns += (in_target
            + indirect.interrupts_ns
            + indirect.switches_ns
            + indirect.attaching_ns
            + window.own_cpu_ns.unwrap_or(0)) as f64;
    }

    fn histogram(
        &self,
        text: &mut String,
        name: &str,
        powers: RangeInclusive<u32>,
        times: fn(&Route) -> &Times,
    ) {
        for (route, Times(counts, sum_ns)) in self.routes.iter().map(|(name, route)| (name, times(route))) {
            let below = |power: u32| counts.range(..power).map(|(_, &count)| count as f64).sum::<f64>() + 0.0;
            let bounds = powers
                .clone()
                .map(|power| (((1u64 << power) as f64 / 1e9).to_string(), power))
                .chain([("+Inf".into(), 64)]);
            write_rows(
                text,
                &format!("{name}_bucket"),
                bounds
                    .map(|(bound, power)| (vec![("route", route.clone()), ("le", bound)], below(power)))
                    .collect(),
            );
            for (part, value) in [("sum", sum_ns / 1e9), ("count", below(64))] {
                write_rows(text, &format!("{name}_{part}"), vec![(vec![("route", route.clone())], value)]);
            }
        }
    }

    pub fn text(&self) -> String {
        let (meta, status, one) = (&self.meta, &self.status, |value: f64| vec![(Vec::new(), value)]);
        let by_route = |value: fn(&Route) -> f64| {
            self.routes.iter().map(|(name, route)| (vec![("route", name.clone())], value(route))).collect()
        };
        let by_event = |value: fn(&(f64, f64)) -> f64| {
            let all = self
                .routes
                .iter()
                .flat_map(|(name, route)| route.events.iter().map(move |event| (name, event)));
            let measured = all.filter(|(_, (event, _))| {
                meta.events.iter().any(|known| known.name == **event && known.unavailable.is_none())
            });
            measured
                .map(|(route, (event, sums))| {
                    (vec![("route", route.clone()), ("event", event.clone())], value(sums))
                })
                .collect()
        };
        let counted = meta.events.iter().filter(|event| event.usage == EventUse::Counted);
        let available = counted.map(|event| {
            (
                vec![("event", event.name.clone()), ("source", event.source.clone().unwrap_or_default())],
                f64::from(event.unavailable.is_none()),
            )
        });
        let about = [
            ("version", Some(env!("CARGO_PKG_VERSION").into())),
            ("proxy", meta.proxy.clone()),
            ("generation", meta.host.generation.clone()),
        ];
        let families: [(&str, &str, Rows); 19] = [
            (
                "info",
                "What is being recorded.",
                vec![(about.map(|(name, value)| (name, value.unwrap_or_default())).into(), 1.0)],
            ),
            (
                "target_processes",
                "The target's processes. It is 0 while the proxy is away.",
                one(status.processes as f64),
            ),
            (
                "requests_total",
                "Requests that began while the probes were in. Over probed_seconds_total, it is the proxy's rate.",
                by_route(|route| route.counted),
            ),
            ("probed_seconds_total", "The time for which requests were probed.", one(self.probed_ns / 1e9)),
            (
                "request_probe_seconds_total",
                "The probes' part of request_cpu_seconds_sum.",
                by_route(|route| route.probe_ns / 1e9),
            ),
            (
                "request_events_total",
                "Each counter's events in measured requests, without the probes' part.",
                by_event(|sums| sums.0),
            ),
            (
                "event_requests_total",
                "The requests that request_events_total is over.",
                by_event(|sums| sums.1),
            ),
            ("event_available", "Whether this host can count the event.", available.collect()),
            (
                "losses_total",
                "Lost data, by kind.",
                self.losses
                    .iter()
                    .map(|(loss, &count)| (vec![("kind", loss.describe().0.into())], count as f64))
                    .collect(),
            ),
            (
                "dropped_samples_total",
                "Samples that did not fit the ring buffer.",
                one(self.dropped_samples as f64),
            ),
            (
                "target_cpu_seconds_total",
                "The target's CPU time, without what cachelens added.",
                one(self.target_ns / 1e9),
            ),
            (
                "overhead_seconds_total",
                "The CPU time that cachelens cost, in itself and in the target.",
                one(self.overhead_ns / 1e9),
            ),
            (
                "startup_seconds_total",
                "The CPU time that starting each recording took, which is outside the budget.",
                one(self.startup_ns / 1e9),
            ),
            (
                "budget_ratio",
                "The most that overhead may be, over the target's CPU time.",
                meta.budget.iter().flat_map(|budget| one(budget.share)).collect(),
            ),
            ("disk_bytes", "The size of the recordings that are kept.", one(status.disk_bytes as f64)),
            ("unsent_recordings", "Recordings that wait for ClickHouse.", one(status.unsent as f64)),
            (
                "dropped_recordings_total",
                "Recordings that the disk cap removed before they were sent.",
                one(status.dropped_unsent as f64),
            ),
            ("push_failures_total", "Tries at sending that failed.", one(status.push_failures as f64)),
            ("routes", "Routes with series of their own.", one(self.routes.len() as f64)),
        ];
        let mut text = String::new();
        let head = |text: &mut String, name: &str, help: &str, kind: &str| {
            _ = writeln!(text, "# HELP cachelens_{name} {help}\n# TYPE cachelens_{name} {kind}")
        };
        for (name, help, rows) in families {
            head(&mut text, name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
            write_rows(&mut text, name, rows);
        }
        head(
            &mut text,
            "request_cpu_seconds",
            "The CPU time of a measured request, probes included.",
            "histogram",
        );
        self.histogram(&mut text, "request_cpu_seconds", CPU_POWERS, |route| &route.cpu);
        head(
            &mut text,
            "request_duration_seconds",
            "The time from a measured request's start to its end.",
            "histogram",
        );
        self.histogram(&mut text, "request_duration_seconds", WALL_POWERS, |route| &route.wall);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::RouteWindow;

    #[test]
    fn routes_stay_bounded_from_one_recording_to_the_next_and_stay_text() {
        let cpu_ns: Histogram = [4095, 4096].into_iter().collect();
        let window = Window {
            routes: [(0, RouteWindow { requests: 2, cpu_ns, ..RouteWindow::default() })].into(),
            ..Window::default()
        };
        let mut metrics = Metrics::new(1);
        ["/a\"\\\n", "/b", "/c"].iter().for_each(|name| metrics.add(&window, &[name.to_string()]));
        let text = metrics.text();
        for line in [
            r#"cachelens_request_cpu_seconds_bucket{route="/a\"\\\\n",le="0.000004096"} 1"#,
            r#"cachelens_requests_total{route="(other)"} 4"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{text}");
        }
    }
}
