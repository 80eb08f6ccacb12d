//! Implements `cachelens fleet`, whose subcommands keep many hosts' recordings in ClickHouse and query them.
//!
//! The server adds recordings up to a chosen `Grain`, and the sums come back as `Recording`s, so the reports
//! share their code with those for files.

mod push;
pub mod server;

use super::capture::{parse_duration, parse_label};
use super::compare::{GateArgs, take_baseline};
use super::inputs::Inputs;
use super::output::{print_document, print_json, progress, save, say, warn};
use super::{flamegraph, report};
use crate::analysis::compare::Side;
use crate::analysis::outliers::Outliers;
use crate::model::Recording;
use crate::profiles::Profiles;
use crate::render;
use crate::store::fleet::{self, Fleet, Grain, Selection};
use anyhow::{Result, ensure};
use server::{AccessArgs, ServerArgs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const EXAMPLES: &str = "Examples:
  cachelens fleet init --url http://localhost:8123
  cachelens fleet push recordings/ --url http://localhost:8123
  cachelens fleet report --url http://localhost:8123 --since 1d --by site
  cachelens fleet outliers --url http://localhost:8123 --where generation=genx";

/// Keep many hosts' recordings in ClickHouse, and report on them
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make the tables, replicated where the cluster has replicas. It is safe to run again, and migrates tables that are not
    #[command(
        after_help = "Examples:\n  cachelens fleet init --cluster edge --url https://a.example:8443 --url https://b.example:8443"
    )]
    Init {
        /// Spread the tables over this cluster of the servers' <remote_servers>
        #[arg(long, value_name = "NAME")]
        cluster: Option<String>,
        #[command(flatten)]
        servers: EachServerArgs,
    },
    Push(push::Args),
    /// Show request costs and cache sensitivity, as `report` does for files
    #[command(
        after_help = "Examples:\n  cachelens fleet report --url http://localhost:8123 --since 6h --by build --html report.html"
    )]
    Report {
        #[command(flatten)]
        shown: report::ReportArgs,
        #[command(flatten)]
        chosen: SelectionArgs,
    },
    /// Compare the values of a label, as `compare` does for files
    #[command(
        after_help = "Examples:\n  cachelens fleet compare --url http://localhost:8123 --by generation --against gen12 --policy fl2-on-gen13"
    )]
    Compare {
        /// Make a side of each value of this label or host setting
        #[arg(long, value_name = "LABEL")]
        by: String,
        /// The value of --by that is the baseline [default: the earliest]
        #[arg(long, value_name = "VALUE")]
        against: Option<String>,
        #[command(flatten)]
        gate: GateArgs,
        #[command(flatten)]
        chosen: SelectionArgs,
    },
    /// Draw a flamegraph, as `flamegraph` does for files
    #[command(
        after_help = "Examples:\n  cachelens fleet flamegraph --url http://localhost:8123 --where build=v2 --diff build=v1 -o change.svg"
    )]
    Flamegraph {
        /// Colour each frame by its change from the recordings that have this label, in place of --where's value for it
        #[arg(long, value_name = "K=V", value_parser = parse_label)]
        diff: Option<(String, String)>,
        #[command(flatten)]
        drawn: flamegraph::DrawArgs,
        #[command(flatten)]
        chosen: SelectionArgs,
    },
    /// Find hosts, and groups of hosts, whose requests cost more than their peers'
    #[command(
        after_help = "Examples:\n  cachelens fleet outliers --url http://localhost:8123 --since 1d --where generation=genx"
    )]
    Outliers {
        /// The least excess that is worth naming
        #[arg(long, value_name = "PERCENT", default_value = "2%", value_parser = parse_excess)]
        least: f64,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Write one page that needs no network
        #[arg(long, value_name = "OUT")]
        html: Option<PathBuf>,
        #[command(flatten)]
        chosen: SelectionArgs,
    },
    /// Drop old days
    #[command(after_help = "Examples:\n  cachelens fleet expire --keep 30d --url http://localhost:8123")]
    Expire {
        /// Drop each whole day that is older than this
        #[arg(long, value_name = "TIME", value_parser = parse_days)]
        keep: Duration,
        #[command(flatten)]
        servers: EachServerArgs,
    },
}

#[derive(clap::Args)]
struct EachServerArgs {
    /// A server's HTTP address. In a cluster, name every server
    #[arg(long, required = true, help_heading = "ClickHouse")]
    url: Vec<String>,
    #[command(flatten)]
    access: AccessArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Recordings")]
struct SelectionArgs {
    /// Only those that began at this time or later: 6h for six hours ago, or a date and time in UTC
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    since: Option<u64>,
    /// Only those that began before this time
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    until: Option<u64>,
    /// Only those with this label, host setting, `host`, `proxy` or `generation`
    #[arg(long = "where", value_name = "K=V", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    #[command(flatten)]
    server: ServerArgs,
}

/// Returns the Unix time, in seconds, of the moment that was `time` ago.
fn seconds_ago(time: Duration) -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(time).as_secs()
}

/// Parses a UTC date, a date and time, or an age such as `6h`, into Unix seconds.
fn parse_moment(text: &str) -> Result<u64, &'static str> {
    // `YYYY-MM-DD` has 10 characters, and `YYYY-MM-DD HH:MM` has 16.
    let omitted_time = match text.trim().len() {
        10 => " 00:00:00",
        16 => ":00",
        _ => "",
    };
    let absolute = humantime::parse_rfc3339_weak(&format!("{}{omitted_time}", text.trim()))
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let unix_seconds =
        absolute.map(|time| time.as_secs()).or(humantime::parse_duration(text).ok().map(seconds_ago));
    unix_seconds.ok_or("write it like 6h, 2d, 2026-03-01 or '2026-03-01 14:30'")
}

/// Reads a time of a day or more. Elsewhere a bare number is seconds, which here would drop everything.
fn parse_days(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text)
        .ok()
        .filter(|time| time.as_secs() >= 86_400)
        .ok_or("write a day or more with its unit, like 30d")
}

/// Parses a percentage into a ratio, so that `2%` gives 1.02.
fn parse_excess(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    percent
        .filter(|percent| (0.0..1e4).contains(percent))
        .map(|percent| 1.0 + percent / 100.0)
        .ok_or("write a percentage, like 2%")
}

impl SelectionArgs {
    fn fetch(&self, by: Option<&str>, grain: Grain) -> Result<Vec<Recording>> {
        ensure!(
            self.since.zip(self.until).is_none_or(|(since, until)| since < until),
            "--since is not before --until; swap them"
        );
        progress("asking the server");
        let selection = Selection {
            since: self.since,
            until: self.until,
            labels: self.labels.clone(),
            by: by.map(Into::into),
        };
        let fetched = self.server.open()?.fetch(&selection, grain)?;
        fetched.shortfall.iter().for_each(|why| warn(why));
        Ok(fetched.recordings)
    }
}

pub fn run(args: Args, profiles: Profiles) -> Result<ExitCode> {
    match args.command {
        Command::Init { cluster, servers } => {
            let clients = servers.url.iter().map(|url| servers.access.client(url)).collect::<Result<_>>()?;
            progress("making the tables");
            fleet::init(clients, &servers.access.database, cluster.as_deref())?
                .iter()
                .for_each(|why| warn(why));
            servers.url.iter().for_each(|url| say(&format!("{url} has the tables")));
            Ok(())
        }
        Command::Expire { keep, servers } => servers.url.iter().try_for_each(|url| {
            let days = fleet::expire(
                &Fleet::open(servers.access.client(url)?, &servers.access.database)?,
                seconds_ago(keep),
            )?;
            say(&format!("dropped {days} days from {url}"));
            Ok(())
        }),
        Command::Push(args) => push::run(args),
        Command::Report { shown, chosen } => {
            let files = chosen.fetch(shown.by.as_deref(), Grain::Groups)?;
            shown.show(Inputs::Fetched(&files), profiles)
        }
        Command::Compare { by, against, gate, chosen } => {
            let policy = gate.policy(&profiles)?;
            let recordings = chosen.fetch(Some(&by), Grain::Units)?;
            let mut sides = Side { recordings: recordings.iter().collect(), ..Side::default() }.split(&by)?;
            return gate.compare_and_report(
                &take_baseline(&mut sides, against.as_deref())?,
                &sides,
                policy.as_ref(),
                &profiles,
            );
        }
        Command::Flamegraph { diff, drawn, mut chosen } => {
            let (new, mut old) = (chosen.fetch(None, Grain::Groups)?, None);
            if let Some((name, value)) = diff {
                chosen.labels.retain(|(other, _)| *other != name);
                chosen.labels.push((name, value));
                old = Some(chosen.fetch(None, Grain::Groups)?);
            }
            drawn.draw(Inputs::Fetched(&new), old.as_deref().map(Inputs::Fetched), Default::default())
        }
        Command::Outliers { least, json, html, chosen } => {
            let outliers = Outliers::among(&chosen.fetch(None, Grain::HostCosts)?, least);
            html.map(|path| save(&path, render::outliers::document(&outliers).html()?.as_bytes()))
                .transpose()?;
            if json { print_json(&outliers) } else { print_document(&render::outliers::document(&outliers)) }
        }
    }
    .map(|()| ExitCode::SUCCESS)
}
