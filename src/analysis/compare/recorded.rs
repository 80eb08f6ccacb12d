//! Takes each metric's value from each recording (a run) of the baseline and the candidate (the two sides).
//!
//! All runs are weighted to one mix, which is each route's share of the requests. Latency is also taken
//! within each band: a range of the host's CPU utilisation.

use super::design::{BATCHES_PER_RUN, Observation, Origin, pair_by_time};
use super::mix::{Mix, Reweighted, common_mix, own_mix};
use super::pair::{Pair, Role};
use super::{Key, Observations, Series, Side};
use crate::analysis::interrupts::Interrupted;
use crate::analysis::statistics::mean_and_standard_error;
use crate::cost::Failures;
use crate::cost::metrics::{THROUGHPUT, recorded_unit};
use crate::model::{Band, Recording, RouteTotals, RouteWindow, Totals};
use std::collections::{BTreeMap, BTreeSet};

/// A band is compared only if it holds more than this share of either side's requests, so that a brief spell
/// at an unusual load does not decide a verdict.
const MIN_SHARE_IN_BAND: f64 = 0.1;
/// A side surely lacks a route if it timed none of its requests, where the other side's mix would have given
/// it this many. By the Poisson distribution, sampling alone does that once in 20,000 times.
const MIN_EXPECTED_REQUESTS: f64 = 10.0;
/// The factor by which a figure may differ between two ways of following requests (`Accounting`), which
/// divide the event loop's time differently and cost the proxy different amounts. `docs/measurements.md` has
/// the figures behind it.
const ACCOUNTING_BIAS: f64 = 1.25;

pub struct Run<'r> {
    pub recording: &'r Recording,
    pub origin: Origin,
    /// The totals of the whole run, at every utilisation.
    pub whole: Totals,
}

impl Run<'_> {
    /// Whether the run knows how long its requests lay in their sockets' queues, or `None` if it timed none.
    pub fn has_queue_times(&self) -> Option<bool> {
        let mut all = RouteWindow::default();
        self.whole.routes.values().for_each(|route| all.merge(&route.times));
        (all.requests > 0).then(|| all.client_latency().is_some())
    }
}

/// The runs of the baseline and of the candidate, without those that a cache experiment disturbed.
pub struct Runs<'r> {
    pub sides: Pair<Vec<Run<'r>>>,
    /// The totals of all of each side's runs.
    pub pooled: Pair<Totals>,
    /// The baseline's mix, over the routes that both sides have.
    pub mix: Mix,
    /// The bands in which either side served over `MIN_SHARE_IN_BAND` of its requests.
    bands: Vec<Band>,
}

/// Gives each run its host and its pair. If every run has a `pair` label, that pairs them. Otherwise runs
/// that took turns are paired.
pub fn origins(sides: &Pair<Vec<&Recording>>) -> Pair<Vec<Origin>> {
    let starts_ns = sides.map(|side| side.iter().map(|recording| recording.meta.started_unix_ns).collect());
    let numbers = pair_by_label(sides).or_else(|| pair_by_time(&starts_ns));
    Pair::from_fn(|role| {
        let origin = |(index, recording): (usize, &&Recording)| Origin {
            host: recording.meta.host.name.clone(),
            pair: numbers.as_ref().and_then(|numbers| Some(numbers[role][index]?.to_string())),
        };
        sides[role].iter().enumerate().map(origin).collect()
    })
}

/// Gives each run its pair's number, counting the `pair` labels in order of time. Returns `None` unless every
/// run has such a label.
fn pair_by_label(sides: &Pair<Vec<&Recording>>) -> Option<Pair<Vec<Option<usize>>>> {
    let mut in_order: Vec<_> = sides.iter().flatten().collect();
    in_order.sort_by_key(|recording| recording.meta.started_unix_ns);
    let mut numbers = BTreeMap::new();
    for recording in in_order {
        let next = numbers.len();
        numbers.entry(recording.meta.labels.get("pair")?).or_insert(next);
    }
    let number = |recording: &&Recording| numbers.get(recording.meta.labels.get("pair")?).copied();
    Some(sides.map(|side| side.iter().map(number).collect()))
}

/// Cuts a recording into consecutive batches of its one-second windows, and adds each batch up. A recording
/// that ClickHouse summed for a fleet has no windows, so its batches are empty.
fn batches(recording: &Recording, band: Option<&Band>) -> Vec<Totals> {
    let windows = &recording.windows;
    let batch = |index: usize| {
        let in_batch =
            &windows[index * windows.len() / BATCHES_PER_RUN..(index + 1) * windows.len() / BATCHES_PER_RUN];
        let in_band = in_batch.iter().filter(|window| Band::admits(band, window.utilisation));
        Totals::of_windows(&recording.meta, &recording.routes, in_band)
    };
    (0..BATCHES_PER_RUN).map(batch).collect()
}

/// The part of the traffic that figures are taken for.
struct Scope<'s> {
    band: Option<&'s Band>,
    /// The mix at which all routes are taken together.
    mix: Mix,
    /// The routes that get figures of their own.
    routes: BTreeSet<&'s String>,
    /// Whether latency includes the time in the socket's queue.
    with_queue: bool,
}

/// The metrics of all routes together and of each route. Within a band, latency is the only metric. `side`
/// supplies the figures of routes that `totals` lacks.
fn figures(totals: &Totals, side: &Totals, scope: &Scope) -> BTreeMap<Key, f64> {
    let single_route_mixes =
        scope.routes.iter().map(|&route| (Some(route), Mix::from([(route.clone(), 1.0)])));
    let mut found = BTreeMap::new();
    for (route, mix) in [(None, scope.mix.clone())].into_iter().chain(single_route_mixes) {
        let run = Reweighted { totals, side, mix: &mix };
        let mut values = run.latencies(scope.with_queue);
        if scope.band.is_none() {
            values.extend(run.mean_request().iter().flat_map(|mean| mean.metrics()));
            match route {
                None => {
                    values.extend(run.host_figures());
                    values.extend(totals.failures().into_iter().flat_map(Failures::metrics));
                }
                Some(route) => {
                    let own = totals.routes.get(route);
                    values
                        .extend(own.and_then(RouteTotals::failures).into_iter().flat_map(Failures::metrics));
                    let requests = own.map_or(0.0, RouteTotals::requests_answered);
                    values.extend(totals.per_second(requests).map(|rate| (THROUGHPUT.into(), rate)));
                }
            }
        }
        for (name, value) in values {
            found.insert(
                Key { route: route.cloned(), name, band: scope.band.cloned(), ..Key::default() },
                value,
            );
        }
    }
    found
}

/// Adds the figures of one kind of recording to `into`. `run_counts` is the number of such recordings on each
/// side, all of which should have each figure that is not within a band.
pub fn add_series(found: Observations, run_counts: Pair<usize>, into: &mut Observations) {
    for (key, series) in found {
        let missing =
            Pair::from_fn(
                |role| if key.band.is_none() { run_counts[role] - series.runs[role].len() } else { 0 },
            );
        let unit = Some(recorded_unit(&key.name).into());
        into.insert(key, Series { missing, unit, ..series });
    }
}

impl<'r> Runs<'r> {
    pub fn of(sides: Pair<&Side<'r>>, mut bands: Vec<Band>) -> Runs<'r> {
        let undisturbed = sides.map(|side| side.undisturbed());
        let origins = origins(&undisturbed);
        let sides = Pair::from_fn(|role| {
            let run = |(&recording, origin): (&&'r Recording, &Origin)| Run {
                recording,
                origin: origin.clone(),
                whole: Totals::of(recording),
            };
            undisturbed[role].iter().zip(&origins[role]).map(run).collect::<Vec<_>>()
        });
        let pooled = sides.map(|runs| Totals::pool(runs.iter().map(|run| &run.whole)));
        bands.retain(|band| {
            Role::BOTH.into_iter().any(|role| {
                let in_band = |run: &Run| Totals::in_band(run.recording, Some(band)).requests_begun();
                sides[role].iter().map(in_band).sum::<f64>()
                    > MIN_SHARE_IN_BAND * pooled[role].requests_begun()
            })
        });
        Runs { mix: common_mix(&pooled.baseline, &pooled.candidate), bands, sides, pooled }
    }

    /// Whether some runs followed their requests in one way, and some in another.
    pub fn mix_accounting(&self) -> bool {
        let mut ways = self.sides.iter().flatten().map(|run| run.recording.meta.accounting);
        ways.next().is_some_and(|first| ways.any(|other| other != first))
    }

    /// The logarithm of the factor by which the sides' times may differ because of their hosts: time that a
    /// hypervisor stole, and interrupts that the proxy had no part in. Each counts only if both sides
    /// measured it.
    fn log_bias_of_hosts(&self) -> f64 {
        let interrupted = self.sides.map(|runs| {
            Interrupted::of(&Vec::from_iter(runs.iter().map(|run| run.recording))).share_from_outside()
        });
        let stolen = self.pooled.map(|side| side.quantities.stolen_share());
        let log_ratio = |shares: Pair<f64>| ((1.0 - shares.baseline) / (1.0 - shares.candidate)).ln().abs();
        [interrupted, stolen]
            .into_iter()
            .filter_map(Pair::both)
            .map(log_ratio)
            .filter(|bias| bias.is_finite())
            .sum()
    }

    /// The routes that one side served and the other surely lacks, each with its share of that side's
    /// requests.
    pub fn routes_only_on(&self, role: Role) -> BTreeMap<&String, f64> {
        let (own, other) = (&self.pooled[role], &self.pooled[role.other()]);
        let unshared = own.routes.iter().filter(|(name, _)| !self.mix.contains_key(*name));
        unshared
            .map(|(name, route)| (name, route.requests_begun() / own.requests_begun()))
            .filter(|(name, _)| own.routes[*name].net_cpu_ns().is_some())
            .filter(|(_, share)| share * other.requests_begun() >= MIN_EXPECTED_REQUESTS)
            .collect()
    }

    /// Adds each run's figures, for the whole run and for each band of utilisation.
    pub fn observe(&self, into: &mut Observations) {
        let unshared = Role::BOTH.into_iter().flat_map(|role| self.routes_only_on(role).into_keys());
        let routes: BTreeSet<&String> = self.mix.keys().chain(unshared).collect();
        let with_queue = self.sides.iter().flatten().all(|run| run.has_queue_times() != Some(false));
        let mut found = Observations::new();
        for band in [None].into_iter().chain(self.bands.iter().map(Some)) {
            let in_band = self
                .sides
                .map(|runs| runs.iter().map(|run| Totals::in_band(run.recording, band)).collect::<Vec<_>>());
            let pooled = in_band.map(Totals::pool);
            let shared_mix = common_mix(&pooled.baseline, &pooled.candidate);
            for role in Role::BOTH {
                // A side keeps its figures where the other timed nothing, so that the gap can be named.
                let is_alone = own_mix(&pooled[role.other()]).is_empty();
                let mix = if is_alone { own_mix(&pooled[role]) } else { shared_mix.clone() };
                let scope = Scope { band, mix, routes: routes.clone(), with_queue };
                let runs = &self.sides[role];
                for (run, run_totals) in runs.iter().zip(&in_band[role]) {
                    // Only a lone run needs to show how much it varies within itself.
                    let batches = if runs.len() == 1 { batches(run.recording, band) } else { Vec::new() };
                    let batches: Vec<_> =
                        batches.iter().map(|batch| figures(batch, run_totals, &scope)).collect();
                    for (key, value) in figures(run_totals, &pooled[role], &scope) {
                        let values = batches.iter().filter_map(|batch| batch.get(&key).copied());
                        let error = mean_and_standard_error(values.clone())
                            .filter(|_| values.count() > 2)
                            .map(|(_, error)| error);
                        let observation = Observation { origin: run.origin.clone(), value, error };
                        found.entry(key).or_default().runs[role].push(observation);
                    }
                }
            }
        }
        let log_bias =
            self.log_bias_of_hosts() + if self.mix_accounting() { ACCOUNTING_BIAS.ln() } else { 0.0 };
        let timed = found.iter_mut().filter(|(key, _)| !Failures::NAMES.contains(&key.name.as_str()));
        timed.for_each(|(_, series)| series.log_bias = log_bias);
        add_series(found, self.sides.map(Vec::len), into);
    }
}
