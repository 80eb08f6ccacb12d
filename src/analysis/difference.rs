//! Finds the requests and the time that a profile stands for. From those it puts the two profiles of a
//! differential flamegraph on one scale, so that more traffic does not read as more cost.

use super::profile::{Filter, Profile};
use super::statistics::ratio;
use crate::model::{Quantities, Quantity, Recording, Totals, Window};
use std::collections::BTreeMap;

/// How the baseline's profile is normalised to the candidate's.
#[derive(Clone, Copy)]
pub struct Scale {
    /// The factor by which the baseline's weights are multiplied.
    pub factor: f64,
    pub per: NormalisedBy,
}

/// What the two profiles have in common after scaling.
#[derive(Clone, Copy)]
pub enum NormalisedBy {
    /// The same number of requests.
    Request,
    /// The same duration.
    Second,
    /// The same total weight.
    Whole,
}

/// The requests and the time that a filter covers in some recordings.
#[derive(Default)]
pub struct Extent {
    timed_requests: f64,
    begun_requests: f64,
    quantities: Quantities,
    /// Whether the filtered samples of any recording stand for every request that was served.
    samples_all_requests: bool,
    /// Where `samples_all_requests` is false, the time for which samples still stood for every request.
    all_requests_ns: f64,
    /// The samples of each event in the time range, whatever their route or thread.
    samples: BTreeMap<String, SampleCounts>,
    /// The earliest start of the time range in any recording.
    start_unix_ns: Option<u64>,
}

/// When a profile was taken. For several recordings it is the first one's start and the sum of their
/// durations, as when pprof merges profiles.
#[derive(Clone, Copy)]
pub struct TimeRange {
    pub start_unix_ns: u64,
    pub duration_ns: u64,
}

#[derive(Default)]
struct SampleCounts {
    kept: f64,
    dropped: f64,
}

/// Splits the recording where the filter's time range begins and ends. Each part's totals come with the share
/// of that part that lies in the range.
fn split_at_range(recording: &Recording, filter: &Filter) -> Vec<(f64, Totals)> {
    if filter.from_ns == 0 && filter.to_ns.is_none() {
        return vec![(1.0, Totals::of(recording))];
    }
    let share = |window: &Window| {
        let end_ns = window.start_ns.saturating_add(window.duration_ns).min(filter.to_ns.unwrap_or(u64::MAX));
        let inside_ns = end_ns.saturating_sub(window.start_ns.max(filter.from_ns));
        ratio(inside_ns as f64, window.duration_ns as f64).unwrap_or(0.0)
    };
    let part = |windows: &[Window]| {
        (share(&windows[0]), Totals::of_windows(&recording.meta, &recording.routes, windows))
    };
    recording.windows.chunk_by(|a, b| share(a) == share(b)).map(part).collect()
}

impl Extent {
    pub fn of<'r>(recordings: impl IntoIterator<Item = &'r Recording>, filter: &Filter) -> Extent {
        let mut extent = Extent::default();
        recordings.into_iter().for_each(|recording| extent.add(recording, filter));
        extent
    }

    pub fn time_range(&self) -> TimeRange {
        TimeRange {
            start_unix_ns: self.start_unix_ns.unwrap_or(0),
            duration_ns: self.duration_ns().unwrap_or(0.0).round() as u64,
        }
    }

    pub fn add(&mut self, recording: &Recording, filter: &Filter) {
        let earlier_ns = recording.meta.merged.map_or(0, |merged| merged.earlier_ns);
        let start_ns =
            recording.meta.started_unix_ns.saturating_sub(earlier_ns).saturating_add(filter.from_ns);
        self.start_unix_ns = Some(self.start_unix_ns.map_or(start_ns, |known| known.min(start_ns)));
        for (share, totals) in split_at_range(recording, filter) {
            self.quantities.add_share_of(&totals.quantities, share);
            for (event, &count) in &totals.dropped_samples {
                self.samples.entry(event.clone()).or_default().dropped += share * count as f64;
            }
            for (name, route) in &totals.routes {
                if filter.route.as_ref().is_none_or(|wanted| wanted == name) {
                    self.timed_requests += share * route.times.requests as f64;
                    self.begun_requests += share * route.requests_begun();
                }
            }
        }
        let mut kept_by_event = vec![0.0; recording.meta.events.len()];
        for sample in recording.samples.iter().filter(|sample| filter.covers(sample.time_ns)) {
            kept_by_event[sample.event.0 as usize] += sample.count() as f64;
        }
        for (event, kept) in recording.meta.events.iter().zip(kept_by_event) {
            self.samples.entry(event.name.clone()).or_default().kept += kept;
        }
        // In some recordings a sample has a route only if its request was timed. A route's samples then stand
        // for the timed requests alone.
        self.samples_all_requests |= filter.route.is_none() || !recording.meta.routes_need_probes;
        let until_ns = recording.meta.routes_without_probes_until_ns.min(filter.to_ns.unwrap_or(u64::MAX));
        self.all_requests_ns += until_ns.saturating_sub(filter.from_ns) as f64;
    }

    /// The share of the samples of the profile's event that were not dropped.
    pub fn kept_share(&self, profile: &Profile) -> f64 {
        let counts = self.samples.get(&profile.event.name).filter(|counts| counts.kept > 0.0);
        counts.map_or(1.0, |counts| counts.kept / (counts.kept + counts.dropped))
    }

    /// The number of requests that the filtered samples stand for.
    fn requests(&self) -> Option<f64> {
        let served = self.quantities.scale_up(self.begun_requests);
        let untimed = served
            .zip(self.duration_ns())
            .map(|(served, ns)| (served - self.timed_requests) * self.all_requests_ns / ns);
        let requests = if self.samples_all_requests {
            served
        } else {
            Some(self.timed_requests + untimed.unwrap_or(0.0))
        };
        requests.filter(|&requests| requests > 0.0)
    }

    fn duration_ns(&self) -> Option<f64> {
        self.quantities.get(Quantity::Duration).filter(|&ns| ns > 0.0)
    }
}

impl Scale {
    /// Scales by requests where both sides have them, or else by time, or else to equal totals. `before` is
    /// the extent of `baseline`, and `after` that of `candidate`.
    pub fn new(baseline: &Profile, before: &Extent, candidate: &Profile, after: &Extent) -> Scale {
        // A side that dropped samples would otherwise look the cheaper.
        let kept = after.kept_share(candidate) / before.kept_share(baseline);
        if let Some((after, before)) = after.requests().zip(before.requests()) {
            Scale { factor: kept * after / before, per: NormalisedBy::Request }
        } else if let Some((after, before)) = after.duration_ns().zip(before.duration_ns()) {
            Scale { factor: kept * after / before, per: NormalisedBy::Second }
        } else {
            Scale {
                factor: ratio(candidate.weight(), baseline.weight()).unwrap_or(1.0),
                per: NormalisedBy::Whole,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{EventId, Meta, RouteId, RouteWindow};

    #[test]
    fn a_routes_samples_stand_for_every_request_until_they_need_probes() {
        let times = RouteWindow { requests: 10, ..RouteWindow::default() };
        let window = Window {
            duration_ns: 1000,
            probed_ns: 100,
            routes: [(RouteId(0), times)].into(),
            ..Window::default()
        };
        let requests = |until_ns| {
            let meta = Meta {
                routes_need_probes: true,
                routes_without_probes_until_ns: until_ns,
                ..Meta::default()
            };
            let recording = Recording {
                meta,
                routes: vec!["/a".into()],
                windows: vec![window.clone()],
                ..Recording::default()
            };
            let mut extent = Extent::default();
            extent.add(&recording, &Filter { route: Some("/a".into()), ..Filter::default() });
            extent.requests()
        };
        assert_eq!([0, 500, 1000].map(requests), [10.0, 55.0, 100.0].map(Some));
    }

    #[test]
    fn the_time_with_routes_is_counted_from_the_first_window_that_was_kept() {
        let all_requests_ns = |until_ns| {
            let mut recording = Recording {
                meta: Meta { routes_without_probes_until_ns: until_ns, ..Meta::default() },
                windows: vec![Window { start_ns: 3000, duration_ns: 1000, ..Window::default() }],
                ..Recording::default()
            };
            recording.restart_at_first_window();
            let mut extent = Extent::default();
            extent.add(&recording, &Filter::default());
            extent.all_requests_ns
        };
        assert_eq!([2000, 3400].map(all_requests_ns), [0.0, 400.0]);
    }

    #[test]
    fn a_baseline_that_dropped_half_its_samples_counts_double() {
        let [old, new] = [(50, 50), (100, 0)].map(|(kept, dropped)| {
            let dropped_samples = [(EventId(0), dropped)].into();
            let windows = vec![Window { duration_ns: 1000, dropped_samples, ..Window::default() }];
            Recording { windows, ..crate::testing::sampled(&[("app`serve", kept)]) }
        });
        let [(baseline, before), (candidate, after)] = [&old, &new].map(|recording| {
            let mut extent = Extent::default();
            extent.add(recording, &Filter::default());
            (Profile::new(&[recording], &Filter::default()).unwrap(), extent)
        });
        assert_eq!(Scale::new(&baseline, &before, &candidate, &after).factor, 2.0);
    }
}
