//! Converts a recording's totals into rows of the ClickHouse table `sums`, which the server can add up across
//! recordings, and converts the summed rows back into totals.
//!
//! A route is a class of requests, and the probes are the uprobes that time them. A load level is the host's
//! CPU utilisation in steps of 5%, from 0 to 19.

use crate::cost;
use crate::model::units::{ratio, serde_name};
use crate::model::{
    CounterTotals, Event, EventUse, Gauge, Histogram, Meta, Quantity, Recording, RouteId, RouteTotals,
    RouteWindow, Statuses, TimeAverage, Totals, TotalsByLoad, Unfinished,
};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// One row of the table `sums`. Rows with the same first four fields add up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sum {
    /// The load level, or `NO_LEVEL`.
    pub level: i8,
    /// The route's name, which is empty in a row about the whole host.
    pub route: String,
    /// What the row measures, such as `requests` or `cpu`.
    pub name: String,
    /// The event, the loss or the note that the row is about.
    pub detail: String,
    pub value: f64,
    /// The number of requests, nanoseconds or recordings that `value` was summed over, or 0 if none is
    /// needed.
    pub weight: f64,
    /// The indices of a histogram's buckets, whose counts are in `counts`.
    pub buckets: Vec<u16>,
    pub counts: Vec<u64>,
}

/// The level of a row about a whole recording, or about time in which the load is unknown.
const NO_LEVEL: i8 = -1;

/// The names of the rows that are needed to compare hosts' CPU time per request, as an SQL list.
pub const COST_ROW_NAMES: &str =
    "'cpu', 'requests', 'untimed', 'probes', 'duration', 'measured', 'utilisation'";

/// The name that each stored quantity has in the table.
const QUANTITIES: [(&str, Quantity); 13] = [
    ("stolen", Quantity::Stolen),
    ("duration", Quantity::Duration),
    ("measured", Quantity::Measured),
    ("probe_hits", Quantity::ProbeHits),
    ("all_probes", Quantity::Probes),
    ("sampling", Quantity::Sampling),
    ("target_cpu", Quantity::TargetCpu),
    ("own_cpu", Quantity::OwnCpu),
    ("interrupts", Quantity::Interrupts),
    ("switches", Quantity::Switches),
    ("attaching", Quantity::Attaching),
    ("running", Quantity::Running),
    ("runnable", Quantity::Runnable),
];

impl Sum {
    fn new(name: &str, value: f64, weight: f64) -> Sum {
        Sum { level: NO_LEVEL, name: name.into(), value, weight, ..Sum::default() }
    }

    fn of_histogram(name: &str, histogram: &Histogram) -> Sum {
        let (buckets, counts) = histogram.sparse().unzip();
        Sum { buckets, counts, ..Sum::new(name, histogram.sum() as f64, histogram.count() as f64) }
    }

    fn with_detail(self, detail: impl Into<String>) -> Sum {
        Sum { detail: detail.into(), ..self }
    }

    fn amount(&self) -> u64 {
        self.value.round() as u64
    }

    /// The row's histogram. A query for costs alone leaves the buckets out, and one bucket then carries the
    /// whole count, so that the mean is still right.
    fn histogram(&self) -> Histogram {
        if self.buckets.is_empty() {
            Histogram::from_sparse(self.amount(), (self.weight > 0.0).then_some((0, self.weight as u64)))
        } else {
            Histogram::from_sparse(
                self.amount(),
                self.buckets.iter().copied().zip(self.counts.iter().copied()),
            )
        }
    }
}

/// An event as JSON, without what differs from one recording to the next.
fn event_json(event: &Event) -> String {
    serde_json::to_string(&Event { per_probe_hit: None, caveats: Vec::new(), ..event.clone() })
        .unwrap_or_default()
}

fn host_rows(totals: &Totals, meta: &Meta) -> Vec<Sum> {
    let mut rows = Vec::new();
    for (name, quantity) in QUANTITIES {
        rows.extend(totals.quantities.get(quantity).map(|amount| Sum::new(name, amount, 0.0)));
    }
    rows.extend(
        totals.gauges.iter().map(|(gauge, average)| Sum::new(gauge.name(), average.integral, average.ns)),
    );
    rows.extend(
        totals
            .losses
            .iter()
            .map(|(loss, &count)| Sum::new("loss", count as f64, 0.0).with_detail(loss.name())),
    );
    for event in meta.events.iter().filter(|event| event.usage == EventUse::Sampled) {
        let dropped = totals.dropped_samples.get(&event.name);
        rows.extend(
            dropped.map(|&count| Sum::new("dropped", count as f64, 0.0).with_detail(event_json(event))),
        );
    }
    rows
}

/// Each of the route's counters, with its event as JSON.
fn counters<'t>(route: &'t RouteTotals, totals: &Totals, meta: &Meta) -> Vec<(String, &'t CounterTotals)> {
    let counter = |(name, counter): (&String, &'t CounterTotals)| {
        let is_source_event = |event: &&Event| {
            event.name == *name && event.usage == EventUse::Counted && totals.takes_counts_of(event)
        };
        Some((event_json(meta.events.iter().find(is_source_event)?), counter))
    };
    route.counters.iter().filter_map(counter).collect()
}

fn route_rows(route: &RouteTotals, totals: &Totals, meta: &Meta) -> Vec<Sum> {
    let RouteTotals { times, outlasted, .. } = route;
    let mut rows = vec![
        Sum::new("requests", times.requests as f64, 0.0),
        Sum::new("untimed", times.untimed as f64, 0.0),
        Sum::new("probes", times.probe_ns as f64, 0.0),
        Sum::of_histogram("cpu", &times.cpu_ns),
        Sum::of_histogram("wall", &times.wall_ns),
    ];
    rows.extend(times.waiting_ns.map(|ns| Sum::new("waiting", ns as f64, times.requests as f64)));
    if times.client_ns.count() > 0 {
        rows.push(Sum::of_histogram("client", &times.client_ns));
        rows.push(Sum::new("queue", times.queue_ns as f64, 0.0));
    }
    for (&blocker, &ns) in &times.blocked_ns {
        rows.push(Sum::new("blocked", ns as f64, 0.0).with_detail(serde_name(blocker)));
    }
    let Statuses { read, client_errors, server_errors, no_response } = times.statuses;
    if read > 0 {
        let counts =
            [("status_4xx", client_errors), ("status_5xx", server_errors), ("no_response", no_response)];
        rows.extend(counts.map(|(name, count)| Sum::new(name, count as f64, read as f64)));
    }
    if outlasted.requests > 0 {
        // The `late_` rows are the requests that were still in flight when the probes were detached.
        rows.push(Sum::new("late_wall", outlasted.wall_ns as f64, outlasted.requests as f64));
        rows.push(Sum::new("late_cpu", outlasted.cpu_ns as f64, outlasted.requests as f64));
    }
    for (event, counter) in counters(route, totals, meta) {
        rows.push(Sum::of_histogram("counter", &counter.counts).with_detail(event));
    }
    rows
}

/// Converts a recording's totals, events and notes into rows.
pub fn to_rows(recording: &Recording) -> Vec<Sum> {
    let (meta, mut rows) = (&recording.meta, Vec::new());
    for (level, totals) in Totals::by_load(recording) {
        let level = level.map_or(NO_LEVEL, |level| level as i8);
        rows.extend(host_rows(&totals, meta).into_iter().map(|row| Sum { level, ..row }));
        for (name, route) in &totals.routes {
            let unlabelled_rows = route_rows(route, &totals, meta).into_iter();
            rows.extend(unlabelled_rows.map(|row| Sum { level, route: name.clone(), ..row }));
        }
    }
    let all_levels = Totals::of(recording);
    for (name, route) in &all_levels.routes {
        for (event, counter) in counters(route, &all_levels, meta) {
            // A `caused` row holds the part of a counter's total that the probes caused.
            let probe_row =
                Sum::new("caused", counter.from_probes, counter.counts.count() as f64).with_detail(event);
            rows.push(Sum { route: name.clone(), ..probe_row });
        }
    }
    rows.extend(meta.events.iter().map(|event| Sum::new("event", 1.0, 0.0).with_detail(event_json(event))));
    rows.extend(meta.notes.iter().map(|note| Sum::new("note", 1.0, 0.0).with_detail(note)));
    rows.extend(cost::served(recording).map(|requests| Sum::new("served", requests, 1.0)));
    rows.retain(|row| row.value.is_finite());
    rows
}

/// The index of `name` in `names`, to which it is added if it is new.
pub fn intern_route(names: &mut Vec<String>, name: &str) -> RouteId {
    let at = names.iter().position(|known| known == name).unwrap_or(names.len());
    names.extend((at == names.len()).then(|| name.into()));
    RouteId(at as u32)
}

/// Adds the events, the notes and the requests served of all the summed recordings to `meta`, which starts as
/// the newest recording's metadata.
fn restore_meta(rows: &[Sum], meta: &mut Meta) -> Result<()> {
    meta.notes.clear();
    for row in rows {
        match (row.name.as_str(), &mut meta.merged) {
            ("event", _) if meta.events.iter().all(|event| event_json(event) != row.detail) => {
                meta.events.push(serde_json::from_str(&row.detail)?)
            }
            ("note", _) => meta.notes.push(row.detail.clone()),
            ("served", Some(merged)) => {
                merged.served = (row.weight == merged.recordings as f64).then_some(row.value)
            }
            _ => {}
        }
    }
    Ok(())
}

/// Fills in `totals` from the rows about the whole host at one load level.
fn restore_host(rows: &[Sum], totals: &mut Totals) -> Result<()> {
    for row in rows {
        if let Some(&(_, quantity)) = QUANTITIES.iter().find(|(name, _)| *name == row.name) {
            totals.quantities.add(quantity, row.value);
        } else if let Some(gauge) = Gauge::ALL.into_iter().find(|gauge| gauge.name() == row.name) {
            totals.gauges.insert(gauge, TimeAverage { integral: row.value, ns: row.weight });
        } else if row.name == "loss" {
            let loss = serde_json::from_value(row.detail.as_str().into()).ok();
            totals.losses.extend(loss.map(|loss| (loss, row.amount())));
        } else if row.name == "dropped" {
            let event: Event = serde_json::from_str(&row.detail)?;
            *totals.dropped_samples.entry(event.name).or_default() += row.amount();
        }
    }
    // The table stores no idle time. The measured time is the probed time plus its share of the idle time, so
    // it stands in for the probed time.
    let quantities = &mut totals.quantities;
    quantities.add(Quantity::Probed, quantities.get_or_zero(Quantity::Measured));
    quantities.estimate_probed_cpu();
    Ok(())
}

/// Rebuilds one route's totals from its `rows` at one load level. `probe_counts` are the `caused` rows of all
/// routes, which give the probes' share of each counter.
fn restore_route(rows: &[Sum], probe_counts: &[Sum], totals: &Totals) -> Result<RouteTotals> {
    let row_named = |name: &str| rows.iter().find(|row| row.name == name);
    let amount = |name| row_named(name).map_or(0, Sum::amount);
    let histogram = |name| row_named(name).map(Sum::histogram).unwrap_or_default();
    let requests = amount("requests");
    let blocked = |row: &Sum| Some((serde_json::from_value(row.detail.as_str().into()).ok()?, row.amount()));
    let times = RouteWindow {
        client_ns: histogram("client"),
        queue_ns: amount("queue"),
        blocked_ns: rows.iter().filter(|row| row.name == "blocked").filter_map(blocked).collect(),
        requests,
        untimed: amount("untimed"),
        probe_ns: amount("probes"),
        waiting_ns: row_named("waiting").filter(|row| row.weight == requests as f64).map(Sum::amount),
        wall_ns: histogram("wall"),
        cpu_ns: histogram("cpu"),
        counters: Default::default(),
        statuses: Statuses {
            read: row_named("status_5xx").map_or(0, |row| row.weight as u64),
            client_errors: amount("status_4xx"),
            server_errors: amount("status_5xx"),
            no_response: amount("no_response"),
        },
    };
    let outlasted = Unfinished {
        requests: row_named("late_wall").map_or(0, |row| row.weight as u64),
        wall_ns: amount("late_wall"),
        cpu_ns: amount("late_cpu"),
    };
    let mut route = RouteTotals { times, outlasted, ..RouteTotals::default() };
    for row in rows.iter().filter(|row| row.name == "counter") {
        let event: Event = serde_json::from_str(&row.detail)?;
        let probe_row =
            probe_counts.iter().find(|other| other.route == row.route && other.detail == row.detail);
        let from_probes =
            probe_row.and_then(|probe_row| ratio(probe_row.value, probe_row.weight)).unwrap_or(0.0)
                * row.weight;
        if totals.takes_counts_of(&event) {
            route.counters.insert(event.name, CounterTotals { counts: row.histogram(), from_probes });
        }
    }
    Ok(route)
}

/// Fills in the `fleet_totals` and the route names of `into` from summed rows. The caller must have set
/// `into.meta.merged`.
pub fn restore(rows: Vec<Sum>, into: &mut Recording) -> Result<()> {
    ensure!(
        rows.iter().all(|row| row.value < u64::MAX as f64),
        "the recordings add up to over 500 years; choose a shorter time, or divide them with --by"
    );
    let (probe_counts, mut rows): (Vec<Sum>, Vec<Sum>) =
        rows.into_iter().partition(|row| row.name == "caused");
    rows.sort_by(|a, b| (a.level, &a.route, &a.detail).cmp(&(b.level, &b.route, &b.detail)));
    restore_meta(&rows, &mut into.meta)?;
    let mut levels = TotalsByLoad::new();
    for group in rows.chunk_by(|a, b| (a.level, &a.route) == (b.level, &b.route)) {
        let Sum { level, route: name, .. } = &group[0];
        let totals = levels.entry(u8::try_from(*level).ok()).or_insert_with(|| Totals::empty(&into.meta));
        if name.is_empty() {
            restore_host(group, totals)?;
        } else {
            let route = restore_route(group, &probe_counts, totals)?;
            totals.routes.insert(name.clone(), route);
            intern_route(&mut into.routes, name);
        }
    }
    into.fleet_totals = Some(levels);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Merged;

    #[test]
    fn a_real_recordings_rows_give_its_totals_back() {
        let file = crate::store::reader::parse(&include_bytes!("../../../tests/fixtures/v1-nginx.clens")[..])
            .unwrap();
        let merged = Some(Merged { recordings: 1, hosts: 1, ..Merged::default() });
        let mut summed = Recording { meta: Meta { merged, ..file.meta.clone() }, ..Recording::default() };
        restore(to_rows(&file), &mut summed).unwrap();
        let [sent, restored] = [&file, &summed].map(Totals::of);
        assert_eq!(
            (&restored.routes["/api"].times, &restored.losses),
            (&sent.routes["/api"].times, &sent.losses)
        );
        assert_eq!(restored.quantities.overhead_ns(), sent.quantities.overhead_ns());
        assert_eq!(cost::served(&summed), cost::served(&file));
        assert!((restored.measured_ns() / sent.measured_ns() - 1.0).abs() < 1e-9);
    }
}
