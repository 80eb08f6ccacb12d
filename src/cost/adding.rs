//! Adds a recording's windows (about a second of counts each) up into `Totals`, and merges `Totals`.
//!
//! To limit overhead, requests may be probed only in bursts: short periods with the probes live. The probed
//! time is the length of those periods. A request that is still in flight at the end of its burst has
//! "outlasted" it, and is counted apart from the timed requests.

use crate::model::units::ratio;
use crate::model::{
    Band, CounterTotals, Event, EventUse, Gauge, Meta, Quantities, Quantity, Recording, RouteId, RouteTotals,
    RouteWindow, TimeAverage, Totals, TotalsByLoad, Unfinished, Window,
};
use std::collections::BTreeMap;

impl Quantities {
    /// The window's times and counts that belong to no single route.
    pub fn of(window: &Window) -> Quantities {
        let mut quantities = Quantities::default();
        let amounts = [
            (Quantity::Duration, Some(window.duration_ns)),
            (Quantity::Probed, Some(window.probed_ns)),
            (Quantity::Idle, Some(window.idle_ns)),
            (Quantity::TargetCpu, window.target_cpu_ns),
            (Quantity::Stolen, window.stolen_ns),
            (Quantity::ProbeHits, Some(window.probe_hits)),
            (Quantity::Probes, Some(window.probe_ns)),
            (Quantity::Sampling, Some(window.sampling_ns)),
            (Quantity::Interrupts, window.indirect.map(|indirect| indirect.interrupts_ns)),
            (
                Quantity::Switches,
                window.indirect.map(|cost| cost.switches_ns.saturating_add(cost.stall_watch_ns)),
            ),
            (Quantity::Attaching, window.indirect.map(|indirect| indirect.attaching_ns)),
            (Quantity::OwnCpu, window.own_cpu_ns),
        ];
        for (quantity, amount) in amounts {
            quantities.0.extend(amount.map(|amount| (quantity, amount as f64)));
        }
        for worker in &window.workers {
            if let Some(runnable_ns) = worker.runnable_ns {
                quantities.add(Quantity::Runnable, runnable_ns as f64);
                quantities.add(Quantity::Running, worker.running_ns as f64);
            }
        }
        quantities.estimate_probed_cpu();
        quantities
    }

    /// Estimates the target's CPU time during the probed time, assuming that it was as busy then as in the
    /// rest of the time.
    pub fn estimate_probed_cpu(&mut self) {
        let share = ratio(self.get_or_zero(Quantity::Probed), self.get_or_zero(Quantity::Duration));
        if let Some((cpu_ns, share)) = self.get(Quantity::TargetCpu).zip(share) {
            self.add(Quantity::ProbedTargetCpu, cpu_ns * share);
        }
    }

    pub fn add(&mut self, quantity: Quantity, amount: f64) {
        *self.0.entry(quantity).or_default() += amount;
    }

    /// Adds `share` times each of `other`'s quantities.
    pub fn add_share_of(&mut self, other: &Quantities, share: f64) {
        other.0.iter().for_each(|(&quantity, amount)| self.add(quantity, share * amount));
    }
}

impl TimeAverage {
    fn merge(&mut self, other: TimeAverage) {
        self.integral += other.integral;
        self.ns += other.ns;
    }
}

fn add_count(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}

fn add_outlasted(total: &mut Unfinished, more: Unfinished) {
    add_count(&mut total.requests, more.requests);
    add_count(&mut total.wall_ns, more.wall_ns);
    add_count(&mut total.cpu_ns, more.cpu_ns);
}

impl RouteTotals {
    pub fn merge(&mut self, other: &RouteTotals) {
        // If all of `other`'s requests outlasted their bursts, its waiting time is unknown. Merging its empty
        // times would make the sum's waiting time unknown too.
        if other.times != RouteWindow::default() {
            self.times.merge(&other.times);
        }
        add_outlasted(&mut self.outlasted, other.outlasted);
        for (event, more) in &other.counters {
            let counter = self.counters.entry(event.clone()).or_default();
            counter.counts.merge(&more.counts);
            counter.from_probes += more.from_probes;
        }
    }
}

impl Totals {
    /// Totals with nothing in them yet, for the events that `meta` lists.
    pub fn empty(meta: &Meta) -> Totals {
        let mut totals = Totals { stall_formula: meta.memory_stalls.clone(), ..Totals::default() };
        for event in meta.events.iter().filter(|event| event.usage == EventUse::Counted) {
            totals.offer_source(&event.name, event.source.as_ref().filter(|_| event.unavailable.is_none()));
        }
        totals
    }

    /// Chooses the one source (the counter really opened) whose counts of `event` these totals hold, since
    /// counts from different sources can't be added. The first source wins, except that a PMU's cycles
    /// replace the TSC's, whose counts are then dropped.
    fn offer_source(&mut self, event: &str, source: Option<&String>) {
        let chosen = self.counter_sources.entry(event.into()).or_default();
        let is_replaceable = chosen.as_deref().is_none_or(|chosen| chosen == Event::TSC_SOURCE);
        if is_replaceable && source.is_some() && source != chosen.as_ref() {
            *chosen = source.cloned();
            self.routes.values_mut().for_each(|route| drop(route.counters.remove(event)));
        }
    }

    /// Whether `event` was available and comes from the source that these totals hold counts of.
    pub fn takes_counts_of(&self, event: &Event) -> bool {
        event.unavailable.is_none() && self.counter_sources.get(&event.name) == Some(&event.source)
    }

    /// Adds up some windows. `route_names` gives the name of each `RouteId` in them.
    pub fn of_windows<'w>(
        meta: &Meta,
        route_names: &[String],
        windows: impl IntoIterator<Item = &'w Window>,
    ) -> Totals {
        let mut totals = Totals::empty(meta);
        let mut routes = BTreeMap::<RouteId, RouteTotals>::new();
        for window in windows {
            totals.add_whole_window_figures(meta, window);
            for (&index, times) in &window.routes {
                routes.entry(index).or_default().times.merge(times);
            }
            for (&index, &outlasted) in &window.unfinished {
                add_outlasted(&mut routes.entry(index).or_default().outlasted, outlasted);
            }
        }
        for (index, mut route) in routes {
            let hits_per_request = probe_hits_per_request(meta, &route.times);
            for (event, counts) in std::mem::take(&mut route.times.counters) {
                let event = &meta.events[event];
                if totals.takes_counts_of(event) {
                    let from_probes =
                        event.per_probe_hit.unwrap_or(0.0) * hits_per_request * counts.count() as f64;
                    route.counters.insert(event.name.clone(), CounterTotals { counts, from_probes });
                }
            }
            totals.routes.entry(route_names[index].clone()).or_default().merge(&route);
        }
        totals.set_measured_time(totals.quantities.measured_over_probed());
        totals
    }

    /// Adds what belongs to no single route: the window's times, the host's readings, and the lost data.
    fn add_whole_window_figures(&mut self, meta: &Meta, window: &Window) {
        self.quantities.add_share_of(&Quantities::of(window), 1.0);
        let readings = [
            (Gauge::Utilisation, window.utilisation),
            (Gauge::Watts, window.conditions.watts),
            (Gauge::Megahertz, window.conditions.mhz),
        ];
        let ns = window.duration_ns as f64;
        for (gauge, reading) in readings {
            if let Some(value) = reading.filter(|value| value.is_finite()) {
                self.gauges.entry(gauge).or_default().merge(TimeAverage { integral: value * ns, ns });
            }
        }
        window
            .losses
            .iter()
            .for_each(|(&loss, &count)| add_count(self.losses.entry(loss).or_default(), count));
        for (&event, &count) in &window.dropped_samples {
            if let Some(event) = meta.events.get(event.0 as usize) {
                add_count(self.dropped_samples.entry(event.name.clone()).or_default(), count);
            }
        }
    }

    /// Sets the time that request rates are divided by: the probed time, plus its share of the wait for the
    /// first traffic.
    fn set_measured_time(&mut self, measured_over_probed: f64) {
        let measured_ns = measured_over_probed * self.quantities.get_or_zero(Quantity::Probed);
        self.quantities.0.insert(Quantity::Measured, measured_ns);
    }

    pub fn of(recording: &Recording) -> Totals {
        Totals::in_band(recording, None)
    }

    pub fn of_all(recordings: &[&Recording]) -> Totals {
        let each: Vec<Totals> = recordings.iter().map(|recording| Totals::of(recording)).collect();
        Totals::pool(&each)
    }

    /// The totals of the time for which the host's CPU utilisation was in `band`. `None` selects all of
    /// the time.
    pub fn in_band(recording: &Recording, band: Option<&Band>) -> Totals {
        let Recording { meta, routes, windows, fleet_totals, .. } = recording;
        match fleet_totals {
            Some(levels) => {
                let is_inside = |level: &&Totals| Band::admits(band, level.gauge(Gauge::Utilisation));
                Totals::pool([&Totals::empty(meta)].into_iter().chain(levels.values().filter(is_inside)))
            }
            None => {
                let inside = windows.iter().filter(|window| Band::admits(band, window.utilisation));
                Totals::of_windows(meta, routes, inside)
            }
        }
    }

    /// The totals at each level of load, which is a 5% step of the host's CPU utilisation. The levels share
    /// the wait for the first traffic in proportion to their probed time, so that they add up to the totals
    /// of the whole recording.
    pub fn by_load(recording: &Recording) -> TotalsByLoad {
        if let Some(levels) = &recording.fleet_totals {
            return levels.clone();
        }
        let mut windows = BTreeMap::<Option<u8>, Vec<&Window>>::new();
        let mut whole = Quantities::default();
        for window in &recording.windows {
            windows.entry(window.load_level()).or_default().push(window);
            whole.add_share_of(&Quantities::of(window), 1.0);
        }
        let add_up = |(level, windows): (Option<u8>, Vec<&Window>)| {
            let mut totals = Totals::of_windows(&recording.meta, &recording.routes, windows);
            totals.set_measured_time(whole.measured_over_probed());
            (level, totals)
        };
        windows.into_iter().map(add_up).collect()
    }

    /// Merges several totals into one.
    pub fn pool<'t>(parts: impl IntoIterator<Item = &'t Totals>) -> Totals {
        let mut all = Totals::default();
        parts.into_iter().for_each(|part| all.merge(part));
        all
    }

    pub fn merge(&mut self, other: &Totals) {
        other.counter_sources.iter().for_each(|(event, source)| self.offer_source(event, source.as_ref()));
        let has_same_source =
            |event: &String| self.counter_sources.get(event) == other.counter_sources.get(event);
        for (name, more) in &other.routes {
            let mut more = more.clone();
            more.counters.retain(|event, _| has_same_source(event));
            self.routes.entry(name.clone()).or_default().merge(&more);
        }
        self.quantities.add_share_of(&other.quantities, 1.0);
        other.gauges.iter().for_each(|(&gauge, &more)| self.gauges.entry(gauge).or_default().merge(more));
        other
            .losses
            .iter()
            .for_each(|(&loss, &count)| add_count(self.losses.entry(loss).or_default(), count));
        for (event, &count) in &other.dropped_samples {
            add_count(self.dropped_samples.entry(event.clone()).or_default(), count);
        }
        self.stall_formula = self.stall_formula.take().or_else(|| other.stall_formula.clone());
    }
}

/// The mean number of probe hits in one of a route's requests: the probes' time over the cost of one hit.
fn probe_hits_per_request(meta: &Meta, times: &RouteWindow) -> f64 {
    let hits = meta.probe_hit_ns.and_then(|hit_ns| ratio(times.probe_ns as f64, hit_ns));
    hits.and_then(|hits| ratio(hits, times.requests as f64)).unwrap_or(0.0)
}
