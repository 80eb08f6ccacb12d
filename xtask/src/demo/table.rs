//! Sets the stand-ins' projected figures beside those that Cloudflare published for its own proxies.

use anyhow::{Context, Result};
use serde_json::Value;

const BASELINE: &str = "gen12";
/// Each column is a stand-in, with the name of its proxy in a report, on a generation.
const COLUMNS: [(&str, &str, &str); 4] = [
    ("FL1", "nginx", "gen13-9755"),
    ("FL1", "nginx", "gen13-9845"),
    ("FL1", "nginx", "gen13"),
    ("FL2", "pingora", "gen13"),
];
/// Each row has its name as published, and the place of its figure at a utilisation. Cloudflare does not say which
/// percentile its latency is.
const ROWS: [(&str, f64, &str); 3] = [
    ("throughput", 0.85, "/requests_per_second/value"),
    ("latency at low utilisation", 0.3, "/p50_ns/value"),
    ("latency at high utilisation", 0.85, "/p50_ns/value"),
];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A generation's one answer for a proxy, which is the row that has its figures under load.
fn answer<'r>(report: &'r Value, proxy: &str, generation: &str) -> Option<&'r Value> {
    let group = items(&report["groups"]).find(|group| group["proxy"] == proxy)?;
    items(&group["sensitivity"]["generations"])
        .find(|row| row["name"] == generation && items(&row["load"]).next().is_some())
}

fn at_load(row: &Value, utilisation: f64, pointer: &str) -> Option<f64> {
    items(&row["load"]).find(|point| point["utilisation"] == utilisation)?.pointer(pointer)?.as_f64()
}

fn print_row(name: &str, cells: impl Iterator<Item = String>) {
    println!("  {name:<40}{}", cells.map(|cell| format!("{cell:>14}")).collect::<String>());
}

/// Prints the table from the JSON of a report on both stand-ins.
pub fn print(report: &Value) -> Result<()> {
    let base =
        answer(report, COLUMNS[0].1, BASELINE).context("the NGINX stand-in has no projection under load")?;
    let print_projected = |name: &str, figure: &dyn Fn(&Value) -> Option<f64>| {
        let change = |(_, proxy, generation)| {
            Some(100.0 * (figure(answer(report, proxy, generation)?)? / figure(base)? - 1.0))
        };
        let cells = COLUMNS
            .into_iter()
            .map(change)
            .map(|change| change.map_or("n/a".into(), |change| format!("{change:+.0}%")));
        print_row(&format!("{name}, projected"), cells);
    };
    print_row("against FL1 on Gen 12", COLUMNS.iter().map(|(stand_in, ..)| stand_in.to_string()));
    print_row("", COLUMNS.iter().map(|(.., generation)| generation.to_string()));
    for (name, utilisation, pointer) in ROWS {
        print_projected(name, &|row| at_load(row, utilisation, pointer));
        let published = |(stand_in, _, generation): (&str, &str, &str)| {
            let is_it = |entry: &&Value| {
                entry["generation"] == generation
                    && entry["figure"]
                        .as_str()
                        .is_some_and(|text| text.starts_with(&format!("{stand_in} {name}")))
            };
            items(&report["published"])
                .find(is_it)
                .and_then(|entry| entry["value"].as_str())
                .unwrap_or("n/a")
                .to_owned()
        };
        print_row("  published", COLUMNS.into_iter().map(published));
    }
    let per_watt = |row: &Value| Some(at_load(row, ROWS[0].1, ROWS[0].2)? / row["watts"].as_f64()?);
    print_projected("throughput per watt", &per_watt);
    println!(
        "  The projections are of the lab's stand-ins, at equal clock and IPC, and their latency is the median. The published\n  \
         figures are of Cloudflare's own proxies, on real hosts. Nothing is fitted to them. report.html has the intervals."
    );
    Ok(())
}
