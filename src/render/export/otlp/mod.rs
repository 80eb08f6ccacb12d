//! Exports profiles in OpenTelemetry's protocol (OTLP). Each container of each recording is a resource, and so are a
//! recording's other processes together. Attributes have their names from the semantic conventions, where those have one.

mod messages;

use super::Measure;
use super::tables::{Tables, table};
use crate::analysis::{Profile, TimeRange, Trace};
use crate::model::{FrameKind, Interner};
use crate::render::printable;
use messages::{Attribute, KeyValue, Request, ResourceProfiles, Stack, Text};
use prost::Message;
use std::collections::BTreeMap;

/// A resource's attributes, by their keys.
type Resource = BTreeMap<String, String>;

/// An export request that is being built.
pub struct Otlp {
    tables: Tables,
    attributes: Interner<Attribute>,
    stacks: Interner<Stack>,
    profiles: BTreeMap<Resource, Vec<messages::Profile>>,
}

impl Default for Otlp {
    fn default() -> Otlp {
        Otlp { tables: Tables::default(), attributes: table(), stacks: table(), profiles: BTreeMap::new() }
    }
}

/// The attributes of the resource that a trace (a set of samples with one stack) belongs to. The user's
/// labels override the rest, so `--label service.name=edge` names the service.
fn resource(trace: &Trace) -> Resource {
    let (meta, container) = (&trace.recording.meta, trace.container);
    let names = container.and_then(|container| container.kubernetes.as_ref());
    let known = [
        ("service.name", Some(&meta.program)),
        ("host.name", Some(&meta.host.name)),
        ("host.cpu.model.name", Some(&meta.host.cpu)),
        ("cachelens.generation", meta.host.generation.as_ref()),
        ("cachelens.proxy", meta.proxy.as_ref()),
        ("container.id", container.map(|container| &container.id)),
        ("k8s.namespace.name", names.map(|names| &names.namespace)),
        ("k8s.pod.name", names.map(|names| &names.pod)),
        ("k8s.container.name", names.map(|names| &names.container)),
    ];
    let known =
        known.into_iter().filter_map(|(key, value)| Some((key, value.filter(|value| !value.is_empty())?)));
    let labels = meta.labels.iter().map(|(key, value)| (key.as_str(), value));
    known.chain(labels).map(|(key, value)| (printable(key), printable(value))).collect()
}

impl Otlp {
    fn attribute(&mut self, key: &str, value: &str) -> u32 {
        let key = self.tables.string(key);
        self.attributes.intern(Attribute { key, value: Some(Text { text: printable(value) }) })
    }

    /// The indices of a trace's stack and of its attributes, which together tell one sample from another.
    fn identity(&mut self, trace: &Trace) -> (u32, Vec<u32>) {
        let attributes = [("thread.name", Some(trace.thread)), ("http.route", trace.route)];
        let locations = self.tables.stack(trace);
        let attributes =
            attributes.iter().filter_map(|&(key, value)| Some(self.attribute(key, value?))).collect();
        (self.stacks.intern(Stack { locations }), attributes)
    }

    /// Adds the profile of one recording.
    pub fn add(&mut self, profile: &Profile, time: TimeRange) {
        // Traces that differ only in their instructions are one sample here.
        let mut by_container = BTreeMap::new();
        for trace in &profile.traces {
            let unseen = || (resource(trace), BTreeMap::<_, u64>::new());
            let (_, weights) = by_container.entry(trace.container).or_insert_with(unseen);
            *weights.entry(self.identity(trace)).or_default() += trace.weight;
        }
        let measure = Measure::of(profile);
        let sample_type = self.tables.value_type(measure.name, measure.unit);
        for (resource, weights) in by_container.into_values() {
            let sample =
                |((stack, attributes), weight)| messages::Sample { stack, attributes, values: vec![weight] };
            self.profiles.entry(resource).or_default().push(messages::Profile {
                sample_type: sample_type.clone(),
                samples: weights.into_iter().map(sample).collect(),
                time_unix_nano: time.start_unix_ns,
                duration_nano: time.duration_ns,
                period_type: measure.period.map(|_| sample_type.clone()),
                period: measure.period,
            });
        }
    }

    fn dictionary(&mut self) -> messages::Dictionary {
        let mut strings = self.tables.strings.take_new();
        let mut mappings = Vec::new();
        for entry in self.tables.mappings.take_new() {
            let build_id = Some(&strings[entry.build_id as usize]).filter(|id| !id.is_empty());
            let attribute = build_id.map(|id| self.attribute("process.executable.build_id.gnu", id));
            mappings
                .push(messages::Mapping { file: entry.file, attributes: attribute.into_iter().collect() });
        }
        let mut locations = Vec::new();
        for entry in self.tables.locations.take_new() {
            let frame_type = entry.kind.map(|kind| match kind {
                FrameKind::Native => "native",
                FrameKind::Kernel => "kernel",
                FrameKind::Lua => "luajit",
            });
            locations.push(messages::Location {
                mapping: entry.mapping,
                address: entry.address,
                lines: Some(entry.line).filter(|line| line.function != 0).into_iter().collect(),
                attributes: frame_type
                    .map(|kind| self.attribute("profile.frame.type", kind))
                    .into_iter()
                    .collect(),
            });
        }
        strings.extend(self.tables.strings.take_new());
        let functions = self.tables.functions.take_new().into_iter();
        messages::Dictionary {
            mappings,
            locations,
            functions: functions
                .map(|entry| messages::Function { name: entry.name, file: entry.file })
                .collect(),
            links: vec![messages::Link { trace_id: vec![0; 16], span_id: vec![0; 8] }],
            strings,
            attributes: self.attributes.take_new(),
            stacks: self.stacks.take_new(),
        }
    }

    /// The body of the request, or `None` if no profile was added.
    pub fn finish(mut self) -> Option<Vec<u8>> {
        let dictionary = self.dictionary();
        let resource_profiles = |(resource, profiles): (Resource, _)| ResourceProfiles {
            resource: messages::Resource {
                attributes: resource
                    .into_iter()
                    .map(|(key, text)| KeyValue { key, value: Text { text } })
                    .collect(),
            },
            scope_profiles: messages::ScopeProfiles {
                scope: messages::Scope {
                    name: "cachelens".into(),
                    version: env!("CARGO_PKG_VERSION").into(),
                },
                profiles,
            },
        };
        let resources: Vec<_> = self.profiles.into_iter().map(resource_profiles).collect();
        (!resources.is_empty()).then(|| Request { resources, dictionary }.encode_to_vec())
    }
}
