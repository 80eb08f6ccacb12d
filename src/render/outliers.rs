//! Lays out the result of `cachelens fleet outliers`: the hosts, and groups of hosts, whose requests take
//! more CPU time than those of their peers (the hosts with the same proxy and server generation).

use super::document::{Block, Document, Part, Table, Tone};
use super::words::times;
use crate::analysis::outliers::{Outlier, Outliers};

/// The most single hosts in a table, which keeps it to about a screenful. `--json` lists them all.
const MAX_SINGLE_HOSTS: usize = 25;

/// Lists the labels and settings in which an outlier differs from its peers, with the peers' values.
fn distinguishing_labels(outlier: &Outlier) -> String {
    let labels = outlier.set_apart_by.iter().map(|difference| {
        format!(
            "{}={} (others: {})",
            difference.label,
            difference.value,
            difference.others.as_deref().unwrap_or("unknown")
        )
    });
    labels.collect::<Vec<_>>().join(", ")
}

pub fn document(outliers: &Outliers) -> Document {
    let mut document = Document::new("cachelens fleet outliers");
    for peers in &outliers.fleets {
        let title = format!(
            "{} on {}, {}{} hosts",
            peers.proxy,
            peers.generation,
            peers.hosts,
            if peers.simulated { " simulated" } else { "" }
        );
        document.add_finding(
            &match peers.groups.first().or(peers.single_hosts.first()) {
                Some(worst) => {
                    let why = if worst.set_apart_by.is_empty() {
                        "No setting sets it apart".into()
                    } else {
                        format!("Set apart by {}", distinguishing_labels(worst))
                    };
                    format!(
                        "{title}: {}={} takes {} the CPU time of its peers. {why}.",
                        worst.label,
                        worst.value,
                        times(worst.ratio)
                    )
                }
                None if peers.hosts_left_out == peers.hosts => {
                    format!("{title}: too few at one load to compare. It takes five.")
                }
                None if peers.hosts_left_out > 0 => format!(
                    "{title}: {} could not be compared, and nothing stands out among the rest.",
                    peers.hosts_left_out
                ),
                None => format!("{title}: nothing stands out."),
            },
            Tone::Neutral,
        );
        let mut table = Table::new(&["who"], &["hosts", "CPU for a request", "p"]).and(&["set apart by"]);
        for outlier in peers.groups.iter().chain(peers.single_hosts.iter().take(MAX_SINGLE_HOSTS)) {
            let p = if outlier.p < 1e-6 { "under 1e-6".into() } else { format!("{:.0e}", outlier.p) };
            table.push([
                format!("{}={}", outlier.label, outlier.value),
                outlier.hosts.len().to_string(),
                times(outlier.ratio),
                p,
                distinguishing_labels(outlier),
            ]);
        }
        let mut notes = vec![format!(
            "Each host is compared with its peers at the same utilisation and on the same routes. p allows for {} tests.",
            outliers.tests
        )];
        notes.extend((peers.hosts_left_out > 0).then(|| {
            format!(
                "{} hosts have too few requests, or too few peers at their load, and are left out.",
                peers.hosts_left_out
            )
        }));
        notes.extend(
            (peers.single_hosts.len() > MAX_SINGLE_HOSTS)
                .then(|| format!("--json has all {} single hosts.", peers.single_hosts.len())),
        );
        document.parts.push(Part::Block(Block::new(&title, table, &notes)));
    }
    document
}
