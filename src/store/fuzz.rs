//! Fuzzes the parsers. Each test mutates a valid input, and takes whatever still parses through analysis and
//! rendering, which must not panic.

use super::*;
use crate::analysis::Report;
use crate::analysis::compare::{Comparison, Side};
use crate::model::{Meta, Recording};
use crate::profiles::{Policy, Profiles};
use crate::render;
use crate::testing::{mutated, seeded};
use proptest::prelude::*;
use serde_json::Value;
use std::sync::LazyLock;

const FIXTURE: &[u8] = include_bytes!("../../tests/fixtures/v1-nginx.clens");
static PROFILES: LazyLock<Profiles> = LazyLock::new(|| Profiles::load(None).unwrap());
static PARSED: LazyLock<Recording> = LazyLock::new(|| reader::parse(FIXTURE).unwrap());

/// Builds a file whose checksums are right, so that damage in the chunks reaches the decoder.
fn file_with_chunks(chunks: &[&[u8]]) -> Vec<u8> {
    let mut file = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    for (raw, index) in chunks.iter().zip(0..) {
        let compressed = zstd::bulk::compress(raw, 1).unwrap();
        file.extend(
            [compressed.len() as u32, raw.len() as u32, checksum(index, raw.len() as u32, &compressed)]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        file.extend(compressed);
    }
    file
}

/// Renders a comparison and a report of the recording, and discards them.
fn render_reports(recording: Recording) {
    let other =
        Recording { meta: Meta { id: "another".into(), ..recording.meta.clone() }, ..recording.clone() };
    let [base, new] = [&other, &recording].map(|run| Side { recordings: vec![run], ..Side::default() });
    render::compare::document(&Comparison::new(&base, &[new], None, &PROFILES).unwrap()).markdown();
    let files = [recording];
    let report = Report::new(&files, &PROFILES);
    render::report::brief(&report).terminal(false);
    render::report::full(&report).terminal(false);
    let _ = render::report::html(&report);
}

/// Collects the numbers in a JSON tree. Only the first few items of each array are visited, so that long
/// arrays do not crowd out the other fields.
fn collect_numbers<'v>(value: &'v mut Value, found: &mut Vec<&'v mut Value>) {
    match value {
        Value::Number(_) => found.push(value),
        Value::Array(items) => items.iter_mut().take(3).for_each(|item| collect_numbers(item, found)),
        Value::Object(fields) => fields.values_mut().take(40).for_each(|field| collect_numbers(field, found)),
        _ => {}
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn mutated_messagepack_does_not_panic(raw in mutated(rmp_serde::to_vec_named(&PARSED.clone().into_batch()).unwrap())) {
        reader::parse(&file_with_chunks(&[&raw])[..]).into_iter().for_each(render_reports);
    }

    #[test]
    fn extreme_numbers_do_not_panic(drop_experiment: bool, edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(vec![0, 1, 65_535, u32::MAX.into(), u64::MAX])), 1..4)) {
        let mut batch = PARSED.clone().into_batch();
        batch.meta.iter_mut().filter(|_| drop_experiment).for_each(|meta| meta.experiment = None);
        let (mut tree, mut found) = (serde_json::to_value(batch).unwrap(), Vec::new());
        collect_numbers(&mut tree, &mut found);
        edits.into_iter().for_each(|(at, number)| **at.get_mut(&mut found) = number.into());
        let mut recording = Recording::default();
        if serde_json::from_value(tree).is_ok_and(|batch| recording.append(batch).is_ok()) {
            render_reports(recording);
        }
    }

    #[test]
    fn a_real_recording_with_a_changed_byte_or_cut_short(at: prop::sample::Index, flip: u8) {
        let (mut bytes, at) = (FIXTURE.to_vec(), at.index(FIXTURE.len()));
        if flip % 4 == 0 { bytes.truncate(at) } else { bytes[at] ^= flip }
        if let Ok(part) = reader::parse(&bytes[..]) {
            prop_assert!(part.damage.is_some() && PARSED.windows.starts_with(&part.windows) && PARSED.samples.starts_with(&part.samples));
        }
    }

    #[test]
    fn text_imports(text in prop_oneof![
        mutated(b"main;work_[k];leaf 12\n# note\nmain;other 300.5\n".to_vec()),
        mutated(b"app 1/2 [003] 10.5: 250 cycles:\n\tff work+0x1 (/bin/a)\n\tffffffff81 k ([kernel])\n\napp 1 10.6: cs: 1f f (b)\n".to_vec()),
    ]) {
        let dir = tempfile::tempdir().unwrap();
        let (input, output) = (dir.path().join("in"), dir.path().join("out"));
        std::fs::write(&input, text).unwrap();
        let mut writer = Writer::create(&output, false).unwrap();
        if let Ok(imported) = import(&input, Meta::default(), "samples", &PROFILES, &mut writer) {
            let recording = read_all(&[output]).unwrap().remove(0);
            prop_assert_eq!((recording.samples.len(), &recording.damage), (imported.samples, &None));
            render_reports(recording);
        }
    }

    #[test]
    fn policies_and_tables(
        policy in mutated(include_bytes!("../../profiles/policies/fl2-on-gen13.toml").to_vec()),
        table in prop_oneof![
            mutated(include_bytes!("../../examples/gen13-published.csv").to_vec()),
            mutated(b"config,requests,duration,errors,latency (p50)\n,k,s,%,ms\nold,9,3,0,2\nold,8,3,0,n/a\nnew,0,4,5,3 us\nTotal,17,,,\n".to_vec()),
            mutated(include_bytes!("../../tests/fixtures/wrk.txt").to_vec()),
            mutated(b"1796119200000000000,200,1500000,0,3\n1796119200500000000,0,2500000,0,3\n".to_vec()),
        ],
    ) {
        let (policy, figures) = (Policy::from_text(&String::from_utf8_lossy(&policy)).ok(), outside::parse(&table[..], "a.csv", None).unwrap_or_default().figures);
        let sides = Side { figures: figures.iter().collect(), ..Side::default() }.split("config").unwrap_or_default();
        if let Some(found) = sides.split_first().and_then(|(base, rest)| Comparison::new(base, rest, policy.as_ref(), &PROFILES).ok()) {
            prop_assert!(found.metrics.iter().all(|metric| metric.ratio.value.is_finite()));
            render::junit::xml(&found);
            render::compare::document(&found).html().unwrap();
        }
    }
}

#[test]
fn a_decompression_bomb_is_refused() {
    let count = MAX_CHUNK_BYTES - 64;
    // Both chunks are MessagePack maps with one key, `routes`: an array of `count` empty strings, and an
    // array of one string of `count` bytes.
    let empty_routes =
        [&b"\x81\xa6routes\xdd"[..], &(count as u32).to_be_bytes(), &vec![0xa0; count]].concat();
    let long_name =
        [&b"\x81\xa6routes\x91\xdb"[..], &(count as u32).to_be_bytes(), &vec![b'a'; count]].concat();
    let first =
        rmp_serde::to_vec_named(&crate::model::Batch { meta: Some(Meta::default()), ..Default::default() })
            .unwrap();
    for chunks in [&[&first[..], &empty_routes][..], &[&first, &long_name, &long_name]] {
        assert!(
            reader::parse(&file_with_chunks(chunks)[..])
                .unwrap_err()
                .to_string()
                .contains(bulk::TRUST_ENV_VAR)
        );
    }
}
