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
/// Each row has its name as published, and the key of its figure at a utilisation. Cloudflare does not say which
/// percentile its latency is.
const ROWS: [(&str, f64, &str); 3] = [
    ("throughput", 0.85, "requests_per_second"),
    ("latency at low utilisation", 0.3, "p50_ns"),
    ("latency at high utilisation", 0.85, "p50_ns"),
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

/// `part` is `value`, or an end of its interval: `low` or `high`.
fn at_load(row: &Value, utilisation: f64, key: &str, part: &str) -> Option<f64> {
    items(&row["load"]).find(|point| point["utilisation"] == utilisation)?[key][part].as_f64()
}

fn print_row(name: &str, cells: impl Iterator<Item = String>) {
    println!("  {name:<30}{}", cells.map(|cell| format!("{cell:>17}")).collect::<String>());
}

/// Prints the table from the JSON of a report on both stand-ins.
pub fn print(report: &Value) -> Result<()> {
    let base =
        answer(report, COLUMNS[0].1, BASELINE).context("the NGINX stand-in has no projection under load")?;
    let print_projected = |name: &str, figure: &dyn Fn(&Value, &str) -> Option<f64>| {
        let change = |(_, proxy, generation), part, part_of_base| {
            let ratio = figure(answer(report, proxy, generation)?, part)? / figure(base, part_of_base)?;
            // Adding zero turns a negative zero into a positive one.
            Some(format!("{:+}%", (100.0 * (ratio - 1.0)).round() + 0.0))
        };
        let range = |column| {
            Some(format!("{} to {}", change(column, "low", "high")?, change(column, "high", "low")?))
        };
        let print_cells = |name, cells: [Option<String>; 4]| {
            print_row(name, cells.into_iter().map(|cell| cell.unwrap_or("n/a".into())));
        };
        println!("  {name}");
        print_cells("  projected", COLUMNS.map(|column| change(column, "value", "value")));
        print_cells("  the intervals allow", COLUMNS.map(range));
    };
    print_row("against FL1 on Gen 12", COLUMNS.iter().map(|(stand_in, ..)| stand_in.to_string()));
    print_row("", COLUMNS.iter().map(|(.., generation)| generation.to_string()));
    for (name, utilisation, key) in ROWS {
        print_projected(name, &|row, part| at_load(row, utilisation, key, part));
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
    let per_watt =
        |row: &Value, part: &str| Some(at_load(row, ROWS[0].1, ROWS[0].2, part)? / row["watts"].as_f64()?);
    print_projected("throughput per watt", &per_watt);
    println!(
        "  The projections are of the lab's stand-ins, at equal clock and IPC, and their latency is the median. The published\n  \
         figures are of Cloudflare's own proxies, on real hosts. Nothing is fitted to them. A range sets the opposite ends\n  \
         of two intervals against each other. Where it is wide, expect another run to give another figure."
    );
    Ok(())
}
