//! Holds the data of one side of a comparison, which is the baseline or a candidate.

use crate::model::units::key;
use crate::model::{Host, OutsideFigure, Recording, Setting, Totals, did_you_mean};
use anyhow::{Result, bail};
use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub struct Side<'r> {
    pub name: String,
    pub recordings: Vec<&'r Recording>,
    /// The figures that another tool measured, from a CSV file.
    pub figures: Vec<&'r OutsideFigure>,
    /// Whether this side is the baseline only because it came first.
    pub is_default_baseline: bool,
}

impl<'r> Side<'r> {
    /// Splits the data into one side for each value of `label`, in the order first seen.
    pub fn split(self, label: &str) -> Result<Vec<Side<'r>>> {
        fn find_or_add_side<'s, 'r>(
            sides: &'s mut Vec<Side<'r>>,
            label: &str,
            labels: &BTreeMap<String, String>,
            description: &str,
        ) -> Result<&'s mut Side<'r>> {
            let Some(value) = labels.get(&key(label)) else {
                bail!("{description} has no `{label}`; {}", did_you_mean(label, labels.keys()));
            };
            let at = sides.iter().position(|side| side.is_named(value)).unwrap_or(sides.len());
            sides.extend((at == sides.len()).then(|| Side { name: value.clone(), ..Side::default() }));
            Ok(&mut sides[at])
        }
        let mut sides = Vec::new();
        for recording in self.recordings {
            let description =
                format!("a recording of {} on {}", recording.meta.program, recording.meta.host.name);
            find_or_add_side(&mut sides, label, &recording.meta.all_labels(), &description)?
                .recordings
                .push(recording);
        }
        for figure in self.figures {
            find_or_add_side(&mut sides, label, &figure.labels, &figure.place)?.figures.push(figure);
        }
        Ok(sides)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.to_lowercase() == name.trim().to_lowercase()
    }

    /// The recordings that looked for requests, whether or not any came, and in which no cache experiment
    /// disturbed their cost.
    pub fn undisturbed(&self) -> Vec<&'r Recording> {
        let is_run = |recording: &&Recording| {
            let sought_requests =
                recording.meta.proxy.is_some() || Totals::of(recording).requests_begun() > 0.0;
            sought_requests && recording.meta.experiment.is_none()
        };
        self.recordings.iter().copied().filter(is_run).collect()
    }

    /// The side's hosts. A CSV row describes a host through those of its columns that are named after
    /// settings.
    pub fn hosts(&self) -> Vec<Host> {
        let described = |figure: &&OutsideFigure| {
            let settings = figure.labels.iter().filter(|(name, _)| Setting::NAMES.contains(&name.as_str()));
            Host {
                name: figure.labels.get("host").unwrap_or(&self.name).clone(),
                generation: figure.labels.get("generation").map(|name| name.to_lowercase().replace(' ', "")),
                settings: settings.map(|(name, value)| (name.clone(), Setting::given(value))).collect(),
                ..Host::default()
            }
        };
        let mut hosts: Vec<Host> = self
            .recordings
            .iter()
            .map(|recording| recording.meta.host.clone())
            .chain(self.figures.iter().map(described))
            .collect();
        hosts.dedup();
        hosts
    }
}
