//! Each recording's value of each metric, at one mix of routes.

use super::design::{Observation, Origin, PARTS, pair_by_time};
use super::mix::{Mix, Reweighted, common_mix};
use super::{Key, Observations, Side};
use crate::analysis::statistics::mean_and_error;
use crate::analysis::{Memory, Sensitivity};
use crate::cost::metrics::THROUGHPUT;
use crate::model::{Band, Estimate, Recording, RouteTotals, Totals};
use crate::profiles::Profiles;
use std::collections::BTreeMap;

/// A band is compared if it holds this share of each side's requests.
const LEAST_IN_BAND: f64 = 0.1;

pub struct Run<'r> {
    pub recording: &'r Recording,
    pub origin: Origin,
    pub whole: Totals,
}

/// The undisturbed runs of the baseline and of the candidate.
pub struct Runs<'r> {
    pub sides: [Vec<Run<'r>>; 2],
    pub pooled: [Totals; 2],
    /// The baseline's mix, over the routes that both sides have.
    pub mix: Mix,
    pub bands: Vec<Band>,
}

/// Gives each run its host and its pair. A `pair` label pairs runs, and without one, runs that took turns are paired.
fn origins(sides: [&[&Recording]; 2]) -> [Vec<Origin>; 2] {
    let starts =
        sides.map(|side| side.iter().map(|recording| recording.meta.started_unix_ns).collect::<Vec<_>>());
    let timed = pair_by_time([&starts[0], &starts[1]]);
    let labelled =
        sides.iter().copied().flatten().all(|recording| recording.meta.labels.contains_key("pair"));
    [0, 1].map(|side| {
        let origin = |(at, recording): (usize, &&Recording)| Origin {
            host: recording.meta.host.name.clone(),
            pair: match labelled {
                true => recording.meta.labels.get("pair").cloned(),
                false => timed.as_ref().and_then(|pairs| Some(format!("{:09}", pairs[side][at]?))),
            },
        };
        sides[side].iter().enumerate().map(origin).collect()
    })
}

/// The totals of each of a recording's consecutive parts. A fleet's sum has no windows, and so no parts.
fn parts(recording: &Recording, band: Option<Band>) -> Vec<Totals> {
    let windows = &recording.windows;
    let part = |index: usize| {
        let own = &windows[index * windows.len() / PARTS..(index + 1) * windows.len() / PARTS];
        let in_band = own.iter().filter(|window| Band::admits(band, window.utilisation));
        Totals::of_windows(&recording.meta, &recording.routes, in_band)
    };
    (0..PARTS).map(part).collect()
}

/// The metrics of all routes together and of each. Within a band, latency is the only metric.
fn figures(totals: &Totals, mix: &Mix, side: &Totals, band: Option<Band>) -> BTreeMap<Key, f64> {
    let each_alone = mix.keys().map(|route| (Some(route), Mix::from([(route.clone(), 1.0)])));
    let mut found = BTreeMap::new();
    for (route, mix) in [(None, mix.clone())].into_iter().chain(each_alone) {
        let run = Reweighted { totals, side, mix: &mix };
        let mut values = run.latencies();
        if band.is_none() {
            values.extend(run.mean_request().iter().flat_map(|mean| mean.metrics()));
            match route {
                None => values.extend(run.host_figures()),
                Some(route) => {
                    let requests = totals.routes.get(route).map_or(0.0, RouteTotals::begun);
                    values.extend(totals.per_second(requests).map(|rate| (THROUGHPUT.into(), rate)));
                }
            }
        }
        for (name, value) in values {
            found.insert(Key { route: route.cloned(), name, band, outside: false }, value);
        }
    }
    found
}

impl<'r> Runs<'r> {
    pub fn of(sides: [&Side<'r>; 2]) -> Runs<'r> {
        let undisturbed = sides.map(Side::undisturbed);
        let origins = origins([&undisturbed[0], &undisturbed[1]]);
        let sides = [0, 1].map(|side| {
            let run = |(&recording, origin): (&&'r Recording, &Origin)| Run {
                recording,
                origin: origin.clone(),
                whole: Totals::of(recording),
            };
            undisturbed[side].iter().zip(&origins[side]).map(run).collect::<Vec<_>>()
        });
        let pooled = sides.each_ref().map(|runs| Totals::pool(runs.iter().map(|run| &run.whole)));
        Runs { mix: common_mix(&pooled[0], &pooled[1]), bands: Vec::new(), sides, pooled }
    }

    pub fn observe(&mut self, into: &mut Observations) {
        for band in [None].into_iter().chain(Band::ALL.map(Some)) {
            let in_band = self
                .sides
                .each_ref()
                .map(|runs| runs.iter().map(|run| Totals::in_band(run.recording, band)).collect::<Vec<_>>());
            let pooled = in_band.each_ref().map(Totals::pool);
            if (0..2).any(|side| pooled[side].begun() <= LEAST_IN_BAND * self.pooled[side].begun()) {
                continue;
            }
            self.bands.extend(band);
            let mix = common_mix(&pooled[0], &pooled[1]);
            for (side, runs) in self.sides.iter().enumerate() {
                for (run, own) in runs.iter().zip(&in_band[side]) {
                    // Only a lone run needs to show how much it varies within itself.
                    let parts = if runs.len() == 1 { parts(run.recording, band) } else { Vec::new() };
                    let parts: Vec<_> = parts.iter().map(|part| figures(part, &mix, own, band)).collect();
                    for (key, value) in figures(own, &mix, &pooled[side], band) {
                        let values = parts.iter().filter_map(|part| part.get(&key).copied());
                        let error = mean_and_error(values.clone())
                            .filter(|_| values.count() > 2)
                            .map(|(_, error)| error);
                        into.entry(key).or_default()[side].push(Observation {
                            origin: run.origin.clone(),
                            value,
                            error,
                        });
                    }
                }
            }
        }
    }
}

/// Adds the results of `sensitivity` and `host --measure`, which come with intervals of their own.
pub fn observe_experiments(sides: [&Side; 2], profiles: &Profiles, into: &mut Observations) {
    let results = |recording: &Recording| {
        let memory =
            recording.meta.memory.iter().flat_map(|bench| Memory::of(bench, &recording.meta.host).figures());
        let mut all: Vec<(Option<String>, String, Estimate)> =
            memory.map(|(name, found)| (None, name, found)).collect();
        if let Some(found) = Sensitivity::of(&[recording], profiles) {
            let overall = [("cold_ratio", found.cold_ratio), ("working_set_bytes", found.working_set_bytes)];
            all.extend(overall.into_iter().filter_map(|(name, found)| Some((None, name.into(), found?))));
            all.extend(
                found
                    .routes
                    .into_iter()
                    .filter_map(|route| Some((Some(route.route), "cold_ratio".into(), route.cold_ratio?))),
            );
        }
        all
    };
    let kinds: [fn(&&Recording) -> bool; 2] = [|r| r.meta.memory.is_some(), |r| r.meta.experiment.is_some()];
    for kind in kinds {
        let recordings = sides.map(|side| side.recordings.iter().copied().filter(kind).collect::<Vec<_>>());
        for (side, origins) in origins([&recordings[0], &recordings[1]]).into_iter().enumerate() {
            for (recording, origin) in recordings[side].iter().zip(origins) {
                for (route, name, found) in results(recording) {
                    let observation = Observation {
                        origin: origin.clone(),
                        value: found.value,
                        error: Some((found.high - found.low) / 4.0),
                    };
                    into.entry(Key { route, name, band: None, outside: false }).or_default()[side]
                        .push(observation);
                }
            }
        }
    }
}
