use super::*;
use crate::model::{Recording, RouteId};
use crate::profiles::Profiles;
use proptest::prelude::*;
use unicode_width::UnicodeWidthStr;

fn fixtures() -> Vec<Recording> {
    crate::store::read_all(&[concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures").into()]).unwrap()
}

fn report_of(recordings: &[Recording]) -> Report {
    Report::new(recordings, &Profiles::load(None).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..crate::testing::seeded() })]

    #[test]
    fn one_recording_fits_one_screen_whatever_its_names(
        which in 0..6usize,
        name in "[a-z 日\\x1b]{1,200}",
        routes in 1..40u32,
        has_experiment: bool,
    ) {
        let mut recording = fixtures().swap_remove(which);
        recording.meta.experiment.take_if(|_| !has_experiment);
        (recording.file, recording.meta.program) = (name.clone(), name.clone());
        recording.meta.notes = vec![name.clone(); 5];
        recording.frames.iter_mut().filter_map(|frame| frame.name.as_mut()).for_each(|text| *text += &name);
        recording.routes.extend((0..routes).map(|number| format!("/{number}")));
        recording.routes.iter_mut().for_each(|route| *route += &name);
        for (sample, number) in recording.samples.iter_mut().zip((0..routes).cycle()) {
            sample.route = Some(RouteId(number));
        }
        let text = brief(&report_of(&[recording])).terminal(false);
        prop_assert!(text.lines().count() <= 40 && text.lines().all(|line| line.width() <= 100), "{text}");
        prop_assert!(!text.contains('\x1b'));
    }
}

#[test]
fn no_lock_interrupt_or_probe_is_blamed_in_a_stored_recording() {
    for recording in fixtures() {
        let report = report_of(&[recording]);
        let group = &report.groups[0];
        let for_cache = group.sensitivity.iter().flat_map(|found| &found.functions);
        let for_cpu = group.breakdown.culprits.iter().map(|culprit| (&culprit.name, &culprit.hotspot));
        let blamed: Vec<_> = for_cache.map(|found| (&found.name, &found.hotspot)).chain(for_cpu).collect();
        let text = format!("{blamed:?}");
        assert!(
            !blamed.is_empty()
                && ["spin_", "irq", "sysvec", "uprobe"].iter().all(|part| !text.contains(part)),
            "{text}"
        );
    }
}

#[test]
fn the_glossary_has_every_abbreviation_and_metric() {
    let glossary = include_str!("../../../docs/glossary.md");
    let report = report_of(&fixtures());
    let text = brief(&report).markdown() + &full(&report).markdown();
    // The rows of tables hold the target's own names, so only the headings, the heads and the notes are read.
    let lines: Vec<_> = text.lines().collect();
    let ours = lines.windows(2).filter(|pair| {
        !pair[0].starts_with(['|', '#']) || pair[0].starts_with("###") || pair[1].starts_with("|-")
    });
    let words = ours.flat_map(|pair| pair[0].split(|c: char| !c.is_alphanumeric()));
    let is_abbreviation = |word: &&str| {
        word.len() > 1 && word.starts_with(char::is_uppercase) && !word.contains(char::is_lowercase)
    };
    let metrics = crate::cost::metrics::RATIOS.iter().map(|metric| metric.heading);
    let missing: std::collections::BTreeSet<_> =
        words.filter(is_abbreviation).chain(metrics).filter(|term| !glossary.contains(term)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
