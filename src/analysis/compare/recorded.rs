//! Each recording's value of each metric, at one mix of routes.

use super::design::{Observation, Origin, PARTS, pair_by_time};
use super::slice::{Mix, Slice, THROUGHPUT};
use super::{Key, Observations, Side};
use crate::analysis::statistics::{mean_and_error, ratio};
use crate::analysis::{Memory, Sensitivity};
use crate::model::{Band, Estimate, Recording, Window};
use crate::profiles::Profiles;
use std::collections::BTreeMap;

/// A band is compared if it holds this share of each side's requests.
const LEAST_IN_BAND: f64 = 0.1;

pub struct Run<'r> {
    pub recording: &'r Recording,
    pub origin: Origin,
    pub whole: Slice<'r>,
}

/// The undisturbed runs of the baseline and of the candidate.
pub struct Runs<'r> {
    pub sides: [Vec<Run<'r>>; 2],
    pub pooled: [Slice<'r>; 2],
    /// The baseline's, over the routes that both sides have.
    pub mix: Mix<'r>,
    pub bands: Vec<Band>,
}

/// A `pair` label pairs runs. Without one, runs that took turns are paired.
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

fn slice<'r>(recording: &'r Recording, windows: &'r [Window], band: Option<Band>) -> Slice<'r> {
    Slice::of(
        recording,
        windows.iter().filter(move |window| band.is_none() || window.utilisation.map(Band::of) == band),
    )
}

/// For all routes together and for each. Within a band, only latency.
fn figures<'r>(slice: &Slice<'r>, mix: &Mix, side: &Slice<'r>, band: Option<Band>) -> BTreeMap<Key, f64> {
    let alone = mix.keys().map(|&route| (Some(route), Mix::from([(route, 1.0)])));
    let mut found = BTreeMap::new();
    for (route, mix) in [(None, mix.clone())].into_iter().chain(alone) {
        let mut values = slice.latencies(&mix, side);
        if band.is_none() {
            values.extend(slice.costs(&mix, side));
            match route {
                None => values.extend(slice.rates(&mix, side)),
                Some(route) => {
                    let requests = slice.routes.get(route).map_or(0.0, |route| route.requests);
                    values.extend(
                        ratio(1e9 * requests, slice.measured_ns).map(|rate| (THROUGHPUT.into(), rate)),
                    );
                }
            }
        }
        found.extend(
            values.into_iter().map(|(name, value)| {
                (Key { route: route.map(Into::into), name, band, outside: false }, value)
            }),
        );
    }
    found
}

impl<'r> Runs<'r> {
    pub fn of(sides: [&Side<'r>; 2]) -> Runs<'r> {
        let calm = sides.map(Side::calm);
        let origins = origins([&calm[0], &calm[1]]);
        let sides = [0, 1].map(|side| {
            let run = |(&recording, origin): (&&'r Recording, &Origin)| Run {
                recording,
                origin: origin.clone(),
                whole: slice(recording, &recording.windows, None),
            };
            calm[side].iter().zip(&origins[side]).map(run).collect::<Vec<_>>()
        });
        let pooled = sides.each_ref().map(|runs| Slice::pool(runs.iter().map(|run| &run.whole)));
        Runs {
            mix: pooled[0].mix(|route| pooled[1].timed(route).is_some()),
            bands: Vec::new(),
            sides,
            pooled,
        }
    }

    pub fn observe(&mut self, into: &mut Observations) {
        for band in [None].into_iter().chain(Band::ALL.map(Some)) {
            let slices = self.sides.each_ref().map(|runs| {
                runs.iter().map(|run| slice(run.recording, &run.recording.windows, band)).collect::<Vec<_>>()
            });
            let pooled = slices.each_ref().map(|slices| Slice::pool(slices.iter()));
            if (0..2).any(|side| pooled[side].requests() <= LEAST_IN_BAND * self.pooled[side].requests()) {
                continue;
            }
            self.bands.extend(band);
            let mix = pooled[0].mix(|route| pooled[1].timed(route).is_some());
            for side in 0..2 {
                for (run, own) in self.sides[side].iter().zip(&slices[side]) {
                    let windows = if self.sides[side].len() == 1 { &run.recording.windows[..] } else { &[] };
                    let parts = (0..PARTS).map(|part| {
                        &windows[part * windows.len() / PARTS..(part + 1) * windows.len() / PARTS]
                    });
                    let parts: Vec<_> = parts
                        .map(|windows| figures(&slice(run.recording, windows, band), &mix, own, band))
                        .collect();
                    for (key, value) in figures(own, &mix, &pooled[side], band) {
                        let values = parts.iter().filter_map(|part| part.get(&key).copied());
                        let error = mean_and_error(values.clone())
                            .filter(|_| values.count() > 2)
                            .map(|found| found.1);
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

/// From `sensitivity` and `host --measure`, whose results come with intervals of their own.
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
