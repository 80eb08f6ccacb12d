//! Defines the basic figures: requests served, time measured, a request's net cost, and cachelens's overhead.
//!
//! The target is the profiled program. To limit overhead, its requests may be probed only in bursts: short
//! periods with the probes live, whose length is the probed time. A net figure has the probes' own cost
//! subtracted.

use super::metrics::{self, EventCounts, Ratios};
use crate::model::units::ratio;
use crate::model::{CounterTotals, Event, Gauge, Quantities, Quantity, Recording, RouteTotals, Totals};
use std::collections::BTreeMap;

impl Quantities {
    pub fn get(&self, quantity: Quantity) -> Option<f64> {
        self.0.get(&quantity).copied()
    }

    /// The quantity, or zero if it is absent. This suits quantities that are absent only from empty totals.
    pub fn get_or_zero(&self, quantity: Quantity) -> f64 {
        self.get(quantity).unwrap_or(0.0)
    }

    /// The time since the first traffic.
    fn active_ns(&self) -> f64 {
        self.get_or_zero(Quantity::Duration) - self.get_or_zero(Quantity::Idle)
    }

    /// The factor that adds to the probed time its share of the wait for the first traffic.
    pub(super) fn measured_over_probed(&self) -> f64 {
        ratio(self.get_or_zero(Quantity::Duration), self.active_ns()).unwrap_or(1.0)
    }

    /// Extrapolates from the `requests` that began in the probed time to the requests in the whole time.
    pub fn scale_up(&self, requests: f64) -> Option<f64> {
        ratio(requests * self.active_ns(), self.get_or_zero(Quantity::Probed))
    }

    /// The time that our BPF programs spent in the target's threads, which the scheduler counts as the
    /// target's.
    fn in_target_ns(&self) -> f64 {
        self.get_or_zero(Quantity::Probes) + self.get_or_zero(Quantity::Sampling)
    }

    /// The CPU time that the target would have used without cachelens.
    pub fn target_alone_ns(&self) -> Option<f64> {
        Some((self.get(Quantity::TargetCpu)? - self.in_target_ns()).max(0.0))
    }

    /// All the CPU time that cachelens cost, in the target and outside it.
    pub fn overhead_ns(&self) -> Option<f64> {
        let outside = [Quantity::Interrupts, Quantity::Switches, Quantity::Attaching, Quantity::OwnCpu];
        Some(self.in_target_ns() + outside.into_iter().map(|part| self.get(part)).sum::<Option<f64>>()?)
    }

    /// The CPU time that cachelens cost, as a share of what the target would have used without it.
    pub fn overhead_share(&self) -> Option<f64> {
        ratio(self.overhead_ns()?, self.target_alone_ns()?)
    }

    /// The share of the target's time on a CPU that a hypervisor took. Requests are timed by the clock, so their CPU
    /// time includes it.
    pub fn stolen_share(&self) -> Option<f64> {
        let stolen_ns = self.get(Quantity::Stolen)?;
        ratio(stolen_ns, stolen_ns + self.get(Quantity::TargetCpu)?)
    }

    /// The share of the workers' running and runnable time that they spent waiting for a CPU.
    pub fn runnable_share(&self) -> Option<f64> {
        let runnable_ns = self.get(Quantity::Runnable)?;
        ratio(runnable_ns, runnable_ns + self.get_or_zero(Quantity::Running))
    }
}

impl CounterTotals {
    /// The sum of the counts, without the probes' share.
    pub fn net_sum(&self) -> f64 {
        (self.counts.sum() as f64 - self.from_probes).max(0.0)
    }
}

impl RouteTotals {
    /// The number of requests that began in the probed time, whether they were timed, only counted, or still
    /// in flight when their burst ended.
    pub fn requests_begun(&self) -> f64 {
        self.times.counted() + self.outlasted.requests as f64
    }

    /// The mean CPU time of a request, without the probes' share. None if no request was timed.
    pub fn net_cpu_ns(&self) -> Option<f64> {
        let net_ns = self.times.cpu_ns.sum().saturating_sub(self.times.probe_ns);
        ratio(net_ns as f64, self.times.cpu_ns.count() as f64)
    }

    /// The mean count of `event` in a request, without the probes' share.
    fn net_count(&self, event: &str) -> Option<f64> {
        let counter = self.counters.get(event)?;
        ratio(counter.net_sum(), counter.counts.count() as f64)
    }
}

/// What a request costs on average, without the probes' share.
#[derive(Clone, Debug)]
pub struct MeanRequest {
    pub cpu_ns: f64,
    /// The mean count of each event that was counted, by its name.
    pub counts: BTreeMap<String, f64>,
    pub ratios: Ratios,
}

impl MeanRequest {
    /// The name, as policies spell it, and the value of each metric that was measured.
    pub fn metrics(&self) -> Vec<(String, f64)> {
        let mut all = vec![(metrics::CPU_TIME.to_owned(), self.cpu_ns)];
        all.extend(self.counts.clone());
        all.extend(
            metrics::RATIOS.iter().filter_map(|ratio| Some((ratio.name.into(), self.ratios.get(ratio)?))),
        );
        all
    }
}

impl Totals {
    pub fn duration_ns(&self) -> f64 {
        self.quantities.get_or_zero(Quantity::Duration)
    }

    /// The time that request rates are divided by: the probed time, plus its share of the wait for the first
    /// traffic.
    pub fn measured_ns(&self) -> f64 {
        self.quantities.get_or_zero(Quantity::Measured)
    }

    /// The share of the time for which requests were probed.
    pub fn measured_share(&self) -> f64 {
        ratio(self.measured_ns(), self.duration_ns()).unwrap_or(0.0).min(1.0)
    }

    /// The requests that began in the probed time, on all routes.
    pub fn requests_begun(&self) -> f64 {
        self.routes.values().map(RouteTotals::requests_begun).sum()
    }

    /// Turns a number of requests that began in the probed time into a rate for one host.
    pub fn per_second(&self, requests: f64) -> Option<f64> {
        ratio(1e9 * requests, self.measured_ns())
    }

    /// The time-weighted mean of a reading of the whole host, such as its power.
    pub fn gauge(&self, gauge: Gauge) -> Option<f64> {
        self.gauges.get(&gauge).and_then(|average| ratio(average.integral, average.ns))
    }

    pub fn cycles_are_from_tsc(&self) -> bool {
        self.counter_sources.get(Event::CYCLES).and_then(Option::as_deref) == Some(Event::TSC_SOURCE)
    }

    /// The weighted mean request of several routes. `mix` pairs each route with its share of the requests.
    /// Returns `None` unless every route has a timed request.
    pub fn mean_request(&self, mix: &[(f64, &RouteTotals)]) -> Option<MeanRequest> {
        let mean = |figure: &dyn Fn(&RouteTotals) -> Option<f64>| -> Option<f64> {
            mix.iter().map(|&(share, route)| Some(share * figure(route)?)).sum()
        };
        let count = |event: &String| Some((event.clone(), mean(&|route| route.net_count(event))?));
        let counts: BTreeMap<String, f64> = mix.first()?.1.counters.keys().filter_map(count).collect();
        // The TSC ticks at a fixed rate whatever the core's clock, so ratios such as IPC must not use it.
        let is_usable = |event: &str| event != Event::CYCLES || !self.cycles_are_from_tsc();
        let ratios = Ratios::of(&EventCounts {
            count: &|event| counts.get(event).copied().filter(|_| is_usable(event)),
            stall_formula: self.stall_formula.as_ref(),
        });
        Some(MeanRequest { cpu_ns: mean(&RouteTotals::net_cpu_ns)?, counts, ratios })
    }
}

/// The estimated number of requests in the whole of a recording, probed or not.
pub fn served(recording: &Recording) -> Option<f64> {
    if let Some(merged) = recording.meta.merged {
        return merged.served;
    }
    let totals = Totals::of(recording);
    totals.quantities.scale_up(totals.requests_begun())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Band, EventUse, Histogram, Meta, RouteWindow, Unfinished, Window};
    use crate::model::{EventId, RouteId};
    use proptest::prelude::*;

    const SECOND_NS: u64 = 1_000_000_000;

    /// A second of which a tenth is probed. Each request takes 100 ns and 300 cycles, of which 10 ns and 30
    /// cycles come from its two probe hits.
    fn window(requests: u64, outlasted: u64, utilisation: f64) -> Window {
        let histogram_of = |value| (0..requests).map(|_| value).collect::<Histogram>();
        let route = RouteWindow {
            requests,
            probe_ns: 10 * requests,
            wall_ns: histogram_of(1000),
            cpu_ns: histogram_of(100),
            counters: [(EventId(0), histogram_of(300))].into(),
            ..RouteWindow::default()
        };
        Window {
            duration_ns: SECOND_NS,
            probed_ns: SECOND_NS / 10,
            utilisation: Some(utilisation),
            routes: [(RouteId(0), route)].into(),
            unfinished: [(RouteId(0), Unfinished { requests: outlasted, ..Unfinished::default() })].into(),
            ..Window::default()
        }
    }

    fn recording(windows: Vec<Window>) -> Recording {
        let cycles = Event {
            source: Some("cpu-cycles".into()),
            per_probe_hit: Some(15.0),
            ..Event::new(Event::CYCLES, EventUse::Counted)
        };
        let meta = Meta { events: vec![cycles], probe_hit_ns: Some(5.0), ..Meta::default() };
        Recording { meta, routes: vec!["/a".into()], windows, ..Recording::default() }
    }

    #[test]
    fn the_probes_share_is_taken_from_time_and_from_counters() {
        let totals = Totals::of(&recording(vec![window(8, 2, 0.5)]));
        let mean = totals.mean_request(&[(1.0, &totals.routes["/a"])]).unwrap();
        assert_eq!((mean.cpu_ns, mean.counts[Event::CYCLES]), (90.0, 270.0));
        assert_eq!(totals.per_second(totals.requests_begun()), Some(100.0));
    }

    #[test]
    fn requests_that_outlasted_a_burst_count_as_served() {
        assert_eq!(served(&recording(vec![window(8, 2, 0.5)])), Some(100.0));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn levels_of_load_add_up_to_their_recording_and_to_its_bands(
            windows in prop::collection::vec((1u64..50, 0u64..3, 0.0..1.0, 0..SECOND_NS / 2), 1..20),
        ) {
            let build = |(requests, outlasted, utilisation, idle_ns)| Window { idle_ns, ..window(requests, outlasted, utilisation) };
            let file = recording(windows.into_iter().map(build).collect());
            let summed = Recording { fleet_totals: Some(Totals::by_load(&file)), windows: Vec::new(), ..file.clone() };
            prop_assert!((Totals::of(&file).measured_ns() / Totals::of(&summed).measured_ns() - 1.0).abs() < 1e-9);
            for band in Band::standard().iter().map(Some).chain([None]) {
                prop_assert_eq!(Totals::in_band(&file, band).routes, Totals::in_band(&summed, band).routes);
            }
        }
    }
}
