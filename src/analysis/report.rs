//! Builds the whole report: an entry for each recording, and a group for each proxy on each server
//! generation.

use super::group::{Group, Identity, Members, add_measured_ratios};
use super::recording::RecordingReport;
use crate::model::Recording;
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
    /// The files in a folder that could not be read, and so are left out.
    pub unreadable: Vec<String>,
}

impl Report {
    pub fn new(files: &[Recording], profiles: &Profiles) -> Report {
        let mut builder = ReportBuilder::new(None, profiles);
        files.iter().for_each(|recording| builder.add(recording));
        builder.finish()
    }

    /// The recordings that a group's costs come from.
    pub fn cost_recordings(&self, group: &Group) -> impl Iterator<Item = &RecordingReport> {
        group.cost_recordings.iter().map(|&index| &self.recordings[index])
    }
}

/// Makes a report from recordings that are given one at a time, and need not be kept.
pub struct ReportBuilder<'a> {
    label: Option<&'a str>,
    profiles: &'a Profiles,
    recordings: Vec<RecordingReport>,
    groups: BTreeMap<Identity, Members>,
}

impl<'a> ReportBuilder<'a> {
    /// With a label, each of its values has groups of its own.
    pub fn new(label: Option<&'a str>, profiles: &'a Profiles) -> ReportBuilder<'a> {
        ReportBuilder { label, profiles, recordings: Vec::new(), groups: BTreeMap::new() }
    }

    pub fn add(&mut self, recording: &Recording) {
        let members = self.groups.entry(Identity::of(recording, self.label, self.profiles)).or_default();
        members.add(self.recordings.len(), recording);
        self.recordings.push(RecordingReport::new(recording, self.profiles));
    }

    pub fn finish(self) -> Report {
        let ReportBuilder { label, profiles, recordings, groups } = self;
        let group = |(identity, members)| Group::new(identity, label, members, profiles);
        let mut groups: Vec<Group> = groups.into_iter().map(group).collect();
        add_measured_ratios(&mut groups);
        let has_projection = groups
            .iter()
            .filter_map(|group| group.sensitivity.as_ref())
            .any(|found| !found.generations.is_empty());
        let published = profiles.generations.iter().filter(|_| has_projection);
        let published = published.flat_map(|generation| generation.published()).collect();
        Report { schema: 1, recordings, groups, published, unreadable: Vec::new() }
    }
}
