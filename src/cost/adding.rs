//! Adds windows up into totals, and totals into larger ones.

use crate::model::units::ratio;
use crate::model::{
    Band, CounterTotals, Event, EventUse, Gauge, Meta, Quantities, Quantity, Recording, RouteId, RouteTotals,
    RouteWindow, TimeAverage, Totals, TotalsByLoad, Unfinished, Window,
};
use std::collections::BTreeMap;

impl Quantities {
    pub fn of(window: &Window) -> Quantities {
        let mut quantities = Quantities::default();
        let amounts = [
            (Quantity::Duration, Some(window.duration_ns)),
            (Quantity::Probed, Some(window.probed_ns)),
            (Quantity::Idle, Some(window.idle_ns)),
            (Quantity::TargetCpu, window.target_cpu_ns),
            (Quantity::ProbeHits, Some(window.probe_hits)),
            (Quantity::Probes, Some(window.probe_ns)),
            (Quantity::Sampling, Some(window.sampling_ns)),
            (Quantity::Interrupts, window.indirect.map(|indirect| indirect.interrupts_ns)),
            (Quantity::Switches, window.indirect.map(|indirect| indirect.switches_ns)),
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

    /// Takes the target to have been as busy while it was probed as in the rest of the time.
    pub fn estimate_probed_cpu(&mut self) {
        let share = ratio(self.or_zero(Quantity::Probed), self.or_zero(Quantity::Duration));
        if let Some((cpu_ns, share)) = self.get(Quantity::TargetCpu).zip(share) {
            self.add(Quantity::ProbedTargetCpu, cpu_ns * share);
        }
    }

    pub fn add(&mut self, quantity: Quantity, amount: f64) {
        *self.0.entry(quantity).or_default() += amount;
    }

    /// Adds this share of each of the other's quantities.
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
        // A route whose requests all outlasted their bursts has no waiting time, and must not hide that of others.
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
    /// Totals with nothing in them yet, for the events of this recording.
    pub fn empty(meta: &Meta) -> Totals {
        let mut totals = Totals { stall_formula: meta.memory_stalls.clone(), ..Totals::default() };
        for event in meta.events.iter().filter(|event| event.usage == EventUse::Counted) {
            totals.offer_source(&event.name, event.source.as_ref().filter(|_| event.unavailable.is_none()));
        }
        totals
    }

    /// Counts from different sources are never added. The first source wins, but a PMU's cycles replace the TSC's.
    fn offer_source(&mut self, event: &str, source: Option<&String>) {
        let chosen = self.counter_sources.entry(event.into()).or_default();
        let gives_way = chosen.as_deref().is_none_or(|chosen| chosen == Event::TSC_SOURCE);
        if gives_way && source.is_some() && source != chosen.as_ref() {
            *chosen = source.cloned();
            self.routes.values_mut().for_each(|route| drop(route.counters.remove(event)));
        }
    }

    /// Whether this event's counts belong in these totals.
    pub fn takes_counts_of(&self, event: &Event) -> bool {
        event.unavailable.is_none() && self.counter_sources.get(&event.name) == Some(&event.source)
    }

    /// `route_names` are those that the windows' indices refer to.
    pub fn of_windows<'w>(
        meta: &Meta,
        route_names: &[String],
        windows: impl IntoIterator<Item = &'w Window>,
    ) -> Totals {
        let mut totals = Totals::empty(meta);
        let mut routes = BTreeMap::<RouteId, RouteTotals>::new();
        for window in windows {
            totals.add_host_figures(meta, window);
            for (&index, times) in &window.routes {
                routes.entry(index).or_default().times.merge(times);
            }
            for (&index, &outlasted) in &window.unfinished {
                add_outlasted(&mut routes.entry(index).or_default().outlasted, outlasted);
            }
        }
        for (index, mut route) in routes {
            let hits_each = probe_hits_each(meta, &route.times);
            for (event, counts) in std::mem::take(&mut route.times.counters) {
                let event = &meta.events[event];
                if totals.takes_counts_of(event) {
                    let from_probes = event.per_probe_hit.unwrap_or(0.0) * hits_each * counts.count() as f64;
                    route.counters.insert(event.name.clone(), CounterTotals { counts, from_probes });
                }
            }
            totals.routes.entry(route_names[index].clone()).or_default().merge(&route);
        }
        totals.set_measured_time(totals.quantities.measured_over_probed());
        totals
    }

    fn add_host_figures(&mut self, meta: &Meta, window: &Window) {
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

    fn set_measured_time(&mut self, over_probed: f64) {
        let measured_ns = over_probed * self.quantities.or_zero(Quantity::Probed);
        self.quantities.0.insert(Quantity::Measured, measured_ns);
    }

    pub fn of(recording: &Recording) -> Totals {
        Totals::in_band(recording, None)
    }

    pub fn of_all(recordings: &[&Recording]) -> Totals {
        let each: Vec<Totals> = recordings.iter().map(|recording| Totals::of(recording)).collect();
        Totals::pool(&each)
    }

    /// The totals of the time for which the host's utilisation was in this band. None stands for all of the time.
    pub fn in_band(recording: &Recording, band: Option<Band>) -> Totals {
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

    /// The levels share the idle time by their probed time, so that they add up to the totals of the whole recording.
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

    pub fn pool<'t>(parts: impl IntoIterator<Item = &'t Totals>) -> Totals {
        let mut all = Totals::default();
        parts.into_iter().for_each(|part| all.merge(part));
        all
    }

    fn merge(&mut self, other: &Totals) {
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

/// The probe hits in a route's mean request.
fn probe_hits_each(meta: &Meta, times: &RouteWindow) -> f64 {
    let hits = meta.probe_hit_ns.and_then(|hit_ns| ratio(times.probe_ns as f64, hit_ns));
    hits.and_then(|hits| ratio(hits, times.requests as f64)).unwrap_or(0.0)
}
