//! A recording's windows as rows that add up, and such sums as windows again.

use crate::model::{Event, Histogram, Recording, RouteWindow, Window, WorkerWindow};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Rows with the same first four fields add up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sum {
    /// The level of load, or -1.
    pub level: i8,
    pub route: String,
    pub name: String,
    pub detail: String,
    pub value: f64,
    /// The requests or the nanoseconds that `value` is over.
    pub weight: f64,
    pub buckets: Vec<u16>,
    pub counts: Vec<u64>,
}

/// All that tells one host's cost from another's.
pub const COST_NAMES: &str = "'cpu', 'requests', 'untimed', 'probes', 'duration', 'measured', 'utilisation'";

type Total<T> = (&'static str, fn(&T) -> Option<u64>, fn(&mut T, u64));
type Mean = (&'static str, fn(&mut Window) -> &mut Option<f64>);

fn worker(window: &mut Window) -> &mut WorkerWindow {
    if window.workers.is_empty() {
        window.workers.push(WorkerWindow::default());
    }
    &mut window.workers[0]
}

fn of_workers(window: &Window, field: fn(&WorkerWindow) -> Option<u64>) -> Option<u64> {
    window
        .workers
        .iter()
        .filter(|worker| worker.runnable_ns.is_some())
        .filter_map(field)
        .reduce(u64::saturating_add)
}

const WINDOW_TOTALS: [Total<Window>; 11] = [
    ("duration", |w| Some(w.duration_ns), |w, n| w.duration_ns = n),
    ("probe_hits", |w| Some(w.probe_hits), |w, n| w.probe_hits = n),
    ("all_probes", |w| Some(w.probe_ns), |w, n| w.probe_ns = n),
    ("sampling", |w| Some(w.sampling_ns), |w, n| w.sampling_ns = n),
    ("target_cpu", |w| w.target_cpu_ns, |w, n| w.target_cpu_ns = Some(n)),
    ("own_cpu", |w| w.own_cpu_ns, |w, n| w.own_cpu_ns = Some(n)),
    (
        "interrupts",
        |w| Some(w.indirect?.interrupts_ns),
        |w, n| w.indirect.get_or_insert_default().interrupts_ns = n,
    ),
    (
        "switches",
        |w| Some(w.indirect?.switches_ns),
        |w, n| w.indirect.get_or_insert_default().switches_ns = n,
    ),
    (
        "attaching",
        |w| Some(w.indirect?.attaching_ns),
        |w, n| w.indirect.get_or_insert_default().attaching_ns = n,
    ),
    ("running", |w| of_workers(w, |worker| Some(worker.running_ns)), |w, n| worker(w).running_ns = n),
    ("runnable", |w| of_workers(w, |worker| worker.runnable_ns), |w, n| worker(w).runnable_ns = Some(n)),
];
const ROUTE_TOTALS: [Total<RouteWindow>; 3] = [
    ("requests", |r| Some(r.requests), |r, n| r.requests = n),
    ("untimed", |r| Some(r.untimed), |r, n| r.untimed = n),
    ("probes", |r| Some(r.probe_ns), |r, n| r.probe_ns = n),
];
const MEANS: [Mean; 3] = [
    ("utilisation", |w| &mut w.utilisation),
    ("watts", |w| &mut w.conditions.watts),
    ("mhz", |w| &mut w.conditions.mhz),
];

/// Without what differs from one recording to the next.
fn spell(event: &Event) -> String {
    serde_json::to_string(&Event { per_probe_hit: None, caveats: Vec::new(), ..event.clone() })
        .unwrap_or_default()
}

/// A row's level, route, name and detail.
type Key<'r> = (i8, &'r str, &'static str, &'r str);

/// Its sum, its weight and its histogram.
type Row = (f64, f64, Histogram);

#[derive(Default)]
struct Rows<'r>(BTreeMap<Key<'r>, Row>);

impl<'r> Rows<'r> {
    fn add(&mut self, key: Key<'r>, value: f64, weight: f64) -> &mut Histogram {
        let row = self.0.entry(key).or_default();
        (row.0, row.1) = (row.0 + value, row.1 + weight);
        &mut row.2
    }

    fn add_histogram(&mut self, key: Key<'r>, more: &Histogram) {
        self.add(key, more.sum() as f64, more.count() as f64).merge(more);
    }
}

pub fn of(recording: &Recording) -> Vec<Sum> {
    let (meta, mut rows, mut whole) = (&recording.meta, Rows::default(), BTreeMap::<u32, RouteWindow>::new());
    let events: Vec<String> = meta.events.iter().map(spell).collect();
    let losses: BTreeMap<_, _> = recording
        .windows
        .iter()
        .flat_map(|window| window.losses.keys())
        .map(|loss| (loss, loss.describe().0))
        .collect();
    let stretch = recording.measured_ns() / recording.total(|window| window.probed_ns).max(1.0);
    for window in &recording.windows {
        let (level, ns) = (window.load_level().map_or(-1, |level| level as i8), window.duration_ns as f64);
        let totals =
            WINDOW_TOTALS.iter().filter_map(|(name, get, _)| Some((*name, "", get(window)? as f64, 0.0)));
        let mut sensed =
            Window { utilisation: window.utilisation, conditions: window.conditions, ..Window::default() };
        let means =
            MEANS.iter().filter_map(|(name, field)| Some((*name, "", (*field(&mut sensed))? * ns, ns)));
        let lost = window.losses.iter().map(|(loss, &count)| ("loss", losses[loss], count as f64, 0.0));
        let dropped = window.dropped_samples.iter().filter_map(|(&event, &count)| {
            Some(("dropped", &**events.get(event as usize)?, count as f64, 0.0))
        });
        for (name, detail, value, weight) in totals.chain(means).chain(lost).chain(dropped).chain([(
            "measured",
            "",
            stretch * window.probed_ns as f64,
            0.0,
        )]) {
            rows.add((level, "", name, detail), value, weight);
        }
        for (&index, costs) in &window.routes {
            let route = &*recording.routes[index as usize];
            whole.entry(index).or_default().merge(costs);
            ROUTE_TOTALS.iter().for_each(|(name, get, _)| {
                _ = rows.add((level, route, name, ""), get(costs).unwrap_or(0) as f64, 0.0)
            });
            rows.add(
                (level, route, "waiting", ""),
                costs.waiting_ns.unwrap_or(0) as f64,
                costs.waiting_ns.map_or(0.0, |_| costs.requests as f64),
            );
            rows.add_histogram((level, route, "cpu", ""), &costs.cpu_ns);
            rows.add_histogram((level, route, "wall", ""), &costs.wall_ns);
            costs.counters.iter().for_each(|(&event, counts)| {
                rows.add_histogram((level, route, "counter", &events[event as usize]), counts)
            });
        }
        for (&index, late) in &window.unfinished {
            for (name, ns) in [("late_wall", late.wall_ns), ("late_cpu", late.cpu_ns)] {
                rows.add(
                    (level, &recording.routes[index as usize], name, ""),
                    ns as f64,
                    late.requests as f64,
                );
            }
        }
    }
    for (index, costs) in &whole {
        for (&event, counts) in &costs.counters {
            let caused = meta.events[event as usize].per_probe_hit.unwrap_or(0.0)
                * recording.meta.hits_each(costs)
                * counts.count() as f64;
            rows.add(
                (-1, &recording.routes[*index as usize], "caused", &events[event as usize]),
                caused,
                counts.count() as f64,
            );
        }
    }
    let described =
        events.iter().map(|event| ("event", event)).chain(meta.notes.iter().map(|note| ("note", note)));
    described.for_each(|(name, detail)| _ = rows.add((-1, "", name, detail), 1.0, 0.0));
    rows.add(
        (-1, "", "served", ""),
        recording.served().unwrap_or(0.0),
        recording.served().map_or(0.0, |_| 1.0),
    );
    let row = |((level, route, name, detail), (value, weight, histogram)): (Key, Row)| {
        let (buckets, counts) = histogram.sparse().unzip();
        Sum {
            level,
            route: route.into(),
            name: name.into(),
            detail: detail.into(),
            value,
            weight,
            buckets,
            counts,
        }
    };
    rows.0.into_iter().map(row).filter(|sum| sum.value.is_finite()).collect()
}

pub fn index_of(names: &mut Vec<String>, name: &str) -> u32 {
    let at = names.iter().position(|known| known == name).unwrap_or(names.len());
    names.extend((at == names.len()).then(|| name.into()));
    at as u32
}

/// Gives `into` one window for each level of load. Its `meta.merged` is set.
pub fn restore(mut sums: Vec<Sum>, into: &mut Recording) -> Result<()> {
    // So that each row finds the rows that it depends on.
    sums.sort_by(|a, b| {
        (a.name != "event", a.name == "waiting", a.name == "caused", &a.detail).cmp(&(
            b.name != "event",
            b.name == "waiting",
            b.name == "caused",
            &b.detail,
        ))
    });
    let (mut windows, mut counters) = (BTreeMap::<i8, Window>::new(), BTreeMap::new());
    let meta = &mut into.meta;
    let mut events: Vec<String> = meta.events.iter().map(spell).collect();
    meta.notes.clear();
    meta.probe_hit_ns = meta.probe_hit_ns.map(|_| 1.0);
    for sum in &sums {
        ensure!(
            sum.value < u64::MAX as f64,
            "the recordings add up to over 500 years; choose a shorter time, or divide them with --by"
        );
        let (name, amount, window) =
            (sum.name.as_str(), sum.value.round() as u64, windows.entry(sum.level).or_default());
        let buckets = sum.buckets.iter().copied().zip(sum.counts.iter().copied());
        let histogram = || {
            if sum.buckets.is_empty() {
                Histogram::from_sparse(amount, (sum.weight > 0.0).then_some((0, sum.weight as u64)))
            } else {
                Histogram::from_sparse(amount, buckets)
            }
        };
        if sum.route.is_empty() {
            match name {
                "event" if index_of(&mut events, &sum.detail) as usize == meta.events.len() => {
                    meta.events.push(serde_json::from_str(&sum.detail)?)
                }
                "note" => meta.notes.push(sum.detail.clone()),
                "served" => meta.merged.iter_mut().for_each(|merged| {
                    merged.served = (sum.weight == merged.recordings as f64).then_some(sum.value)
                }),
                "measured" => window.probed_ns = amount,
                "loss" => window.losses.extend(
                    serde_json::from_value(sum.detail.as_str().into()).ok().map(|loss| (loss, amount)),
                ),
                "dropped" => _ = window.dropped_samples.insert(index_of(&mut events, &sum.detail), amount),
                _ => {
                    WINDOW_TOTALS
                        .iter()
                        .filter(|total| total.0 == name)
                        .for_each(|total| total.2(window, amount));
                    MEANS
                        .iter()
                        .filter(|mean| mean.0 == name && sum.weight > 0.0)
                        .for_each(|mean| *mean.1(window) = Some(sum.value / sum.weight));
                }
            }
            continue;
        }
        let route = index_of(&mut into.routes, &sum.route);
        match name {
            "late_wall" => {
                (
                    window.unfinished.entry(route).or_default().wall_ns,
                    window.unfinished.entry(route).or_default().requests,
                ) = (amount, sum.weight as u64)
            }
            "late_cpu" => window.unfinished.entry(route).or_default().cpu_ns = amount,
            // Each route gets its own copy of the event, to carry what the probes caused on that route.
            "counter" => {
                let event: Event = serde_json::from_str(&sum.detail)?;
                let index = *counters.entry((route, &sum.detail)).or_insert_with(|| {
                    meta.events.push(event);
                    meta.events.len() as u32 - 1
                });
                window.routes.entry(route).or_default().counters.insert(index, histogram());
            }
            "caused" => {
                let costs = windows.values().filter_map(|window| window.routes.get(&route));
                let (probe_ns, requests) = costs.fold((0.0, 0.0), |sums, costs| {
                    (sums.0 + costs.probe_ns as f64, sums.1 + costs.requests as f64)
                });
                let each = Some(sum.value / sum.weight * requests / probe_ns).filter(|each| each.is_finite());
                counters
                    .get(&(route, &sum.detail))
                    .into_iter()
                    .for_each(|&index| meta.events[index as usize].per_probe_hit = each);
            }
            _ => {
                let costs = window.routes.entry(route).or_default();
                match name {
                    "cpu" => costs.cpu_ns = histogram(),
                    "wall" => costs.wall_ns = histogram(),
                    "waiting" => costs.waiting_ns = (sum.weight == costs.requests as f64).then_some(amount),
                    _ => ROUTE_TOTALS
                        .iter()
                        .filter(|total| total.0 == name)
                        .for_each(|total| total.2(costs, amount)),
                }
            }
        }
    }
    into.windows = windows.into_values().filter(|window| *window != Window::default()).collect();
    Ok(())
}
