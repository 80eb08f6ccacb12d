//! Lays out the report as an HTML page: the findings and their charts, then each group's data, routes, code and
//! flamegraph, and then the rest, folded away.

use super::{cache, cpu, curve, data, details, gaps, load, with_findings};
use crate::analysis::{Culprit, Group, Report, Work};
use crate::render::document::{Block, Chooser, Part, Section};
use crate::render::flamegraph::{self, Layout};
use anyhow::Result;

/// The most routes that can be chosen, each of which adds a flamegraph to the file.
const MAX_ROUTES: usize = 12;
const MAX_FUNCTIONS: usize = 8;
/// The most generations in the first table and on the chart. The folded tables have the rest.
const MAX_GENERATIONS: usize = 5;

pub fn html(report: &Report) -> Result<String> {
    let mut document = with_findings(report, usize::MAX);
    document.parts.extend(curve::chart(&report.groups, MAX_GENERATIONS).map(Part::Chart));
    document
        .parts
        .extend(cache::generations_overview(&report.groups, MAX_GENERATIONS).into_iter().map(Part::Block));
    document.parts.extend(load::chart(&report.groups).map(Part::Chart));
    for group in &report.groups {
        let for_cache = group.sensitivity.iter().flat_map(|found| {
            [
                load::overview(found, MAX_GENERATIONS),
                data::brief_block(found, MAX_FUNCTIONS),
                data::contention_block(found),
                cache::culprits_block(found, MAX_FUNCTIONS),
            ]
        });
        let mut parts = Vec::from_iter(for_cache.filter(Block::has_rows).map(Part::Block));
        parts.extend(chooser(group)?.map(Part::Chooser));
        document.sections.push(Section::new(&group.title, parts));
        let graphs = group.other_profiles().into_iter();
        let graphs =
            graphs.map(|profile| flamegraph::embed(&profile, &Layout::default()).map(Part::Flamegraph));
        document.details.push(Section::new(
            &format!("More flamegraphs of {}", group.title),
            graphs.collect::<Result<_>>()?,
        ));
    }
    let cautions = Block::of_notes("Keep in mind", &gaps::cautions(report, usize::MAX));
    document.details.push(Section::new("Caveats", vec![Part::Block(cautions)]));
    document.details.extend(details::sections(report, |group| {
        format!("Every figure and its method, for {}", group.title)
    }));
    document.sections.retain(|section| !section.is_empty());
    document.details.retain(|section| !section.is_empty());
    document.html()
}

/// The table of the CPU time's parts, in which choosing a row shows that part's code and flamegraph.
fn chooser(group: &Group) -> Result<Option<Chooser>> {
    let breakdown = &group.breakdown;
    let pane = |work: Option<&Work>, culprits: &[Culprit], samples| {
        let title = format!("Code to blame: {}", work.map_or("everything", cpu::work_name));
        let mut parts = vec![Part::Block(cpu::culprits_block(&title, culprits, samples, MAX_FUNCTIONS))];
        if let Some(profile) = group.cpu_profile(work) {
            parts.push(Part::Flamegraph(flamegraph::embed(&profile, &Layout::default())?));
        }
        Ok(parts)
    };
    let (shown, _) = cpu::split_parts(&breakdown.parts, MAX_ROUTES);
    let each = shown.iter().map(|part| pane(Some(&part.work), &part.culprits, part.samples));
    let panes = [pane(None, &breakdown.culprits, breakdown.samples)]
        .into_iter()
        .chain(each)
        .collect::<Result<_>>()?;
    let table = cpu::parts_table(group, MAX_ROUTES, Some("everything")).without_empty_columns();
    let rows =
        Block::new("Where the CPU time goes", table, &["Choose a row to see its code and its flamegraph."]);
    Ok((!shown.is_empty()).then_some(Chooser { rows, panes }))
}
