//! Builds the whole report: an entry for each recording, and a group for each proxy on each server
//! generation.

use super::group::{Group, Identity, add_measured_ratios};
use super::profile::{Filter, Profile};
use super::recording::RecordingReport;
use crate::model::{Event, EventUse, Recording};
use crate::profiles::{Profiles, Published};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

/// The JSON of `cachelens report`.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Report {
    /// The version of this JSON format.
    pub schema: u32,
    pub recordings: Vec<RecordingReport>,
    pub groups: Vec<Group>,
    /// Others' published measurements of the server generations. The list is empty unless the report projects
    /// costs onto those generations.
    pub published: Vec<Published>,
}

impl Report {
    pub fn new(files: &[Recording], profiles: &Profiles) -> Report {
        Report::by(files, None, profiles)
    }

    /// Makes a report in which each value of the label has groups of its own.
    pub fn by(files: &[Recording], label: Option<&str>, profiles: &Profiles) -> Report {
        let mut members = BTreeMap::<Identity, Vec<usize>>::new();
        for (index, recording) in files.iter().enumerate() {
            members.entry(Identity::of(recording, label, profiles)).or_default().push(index);
        }
        let group = |(identity, members)| Group::new(identity, label, members, files, profiles);
        let mut groups: Vec<Group> = members.into_iter().map(group).collect();
        add_measured_ratios(&mut groups, files);
        let has_projection = groups
            .iter()
            .filter_map(|group| group.sensitivity.as_ref())
            .any(|found| !found.generations.is_empty());
        Report {
            schema: 1,
            recordings: files.iter().map(|recording| RecordingReport::new(recording, profiles)).collect(),
            groups,
            published: profiles
                .generations
                .iter()
                .filter(|_| has_projection)
                .flat_map(|generation| generation.published())
                .collect(),
        }
    }

    /// The recordings that a group's costs come from.
    pub fn cost_recordings(&self, group: &Group) -> impl Iterator<Item = &RecordingReport> {
        group.cost_recordings.iter().map(|&index| &self.recordings[index])
    }

    /// For each group, a profile of each event that has samples. `files` must be the recordings that the
    /// report was made from.
    pub fn profiles<'r>(&self, files: &'r [Recording]) -> Vec<Vec<Profile<'r>>> {
        let profile = |indices: &[usize], event: &str| {
            let recordings: Vec<&Recording> = indices.iter().map(|&index| &files[index]).collect();
            Profile::new(&recordings, &Filter { event: Some(event.into()), ..Filter::default() }).ok()
        };
        let of_group = |group: &Group| {
            let events = &files[group.cost_recordings[0]].meta.events;
            let sampled = events.iter().filter(|event| event.usage == EventUse::Sampled);
            let mut profiles: Vec<_> =
                sampled.filter_map(|event| profile(&group.cost_recordings, &event.name)).collect();
            if group.sensitivity.as_ref().is_some_and(|found| !found.functions.is_empty()) {
                profiles.extend(profile(&group.recordings, Event::CACHE_SENSITIVITY));
            }
            profiles
        };
        self.groups.iter().map(of_group).collect()
    }
}
