//! The report as one page that needs no network.

use super::chart::Axes;
use super::flamegraph;
use super::view::View;
use crate::analysis::{Filter, Group, Profile, Report};
use crate::model::{Event, EventUse, Recording};
use anyhow::Result;
use minijinja::{Environment, Value, context};
use serde::Serialize;

#[derive(Serialize)]
pub struct Flame {
    title: String,
    svg: String,
    height: u32,
}

impl Flame {
    pub fn new(profile: &Profile, title: &str, layout: &flamegraph::Layout) -> Result<Flame> {
        let svg = flamegraph::svg(profile, title, layout)?;
        let svg = &svg[svg.find("<svg").unwrap_or(0)..];
        let height = svg.split("height=\"").nth(1).and_then(|rest| rest.split('"').next()?.parse().ok());
        Ok(Flame { title: flamegraph::describe(profile), height: height.unwrap_or(600), svg: svg.into() })
    }
}

pub(super) fn render(template: &str, values: Value) -> Result<String> {
    let mut environment = Environment::new();
    // The names' ending turns escaping on.
    environment.add_template("head.html", include_str!("templates/head.html"))?;
    environment.add_template("parts.html", include_str!("templates/parts.html"))?;
    Ok(environment.render_named_str(
        "page.html",
        template,
        context! { version => env!("CARGO_PKG_VERSION"), ..values },
    )?)
}

/// `recordings` are those of the report, in its order.
pub fn report(report: &Report, recordings: &[&Recording]) -> Result<String> {
    let axes =
        Axes::new(&report.groups.iter().filter_map(|group| group.sensitivity.as_ref()).collect::<Vec<_>>());
    let charts: Vec<_> = report.groups.iter().map(|group| axes.chart(group.sensitivity.as_ref()?)).collect();
    let flames = report.groups.iter().map(|group| flames(group, recordings)).collect::<Result<Vec<_>>>()?;
    render(
        include_str!("templates/report.html"),
        context! { title => "cachelens report", view => View::new(report), charts, flames },
    )
}

/// One for each event that has samples.
fn flames(group: &Group, recordings: &[&Recording]) -> Result<Vec<Flame>> {
    let members: Vec<_> = group.cost_recordings.iter().map(|&index| recordings[index]).collect();
    let sampled = members[0].meta.events.iter().filter(|event| event.usage == EventUse::Sampled);
    let filters = sampled.map(|event| Filter { event: Some(event.name.clone()), ..Filter::default() });
    let flame = |profile: Profile| Flame::new(&profile, &group.title, &flamegraph::Layout::default());
    let all: Vec<_> = group.recordings.iter().map(|&index| recordings[index]).collect();
    let gained =
        Profile::new(&all, &Filter { event: Some(Event::CACHE_SENSITIVITY.into()), ..Filter::default() })
            .ok();
    let gained =
        gained.filter(|_| group.sensitivity.as_ref().is_some_and(|found| !found.functions.is_empty()));
    filters.filter_map(|filter| Profile::new(&members, &filter).ok()).chain(gained).map(flame).collect()
}
