//! Implements `cachelens host`, which describes a host and can benchmark its memory.

use super::capture::DescriptionArgs;
use super::output::{confirm, print_document, print_json, progress, save, say};

use crate::analysis::HostReport;
use crate::host::{Machine, measure};
use crate::model::units::{bytes, percent};
use crate::model::{Batch, Host, MemoryBench, Meta};
use crate::profiles::Profiles;
use crate::render;
use crate::store::Writer;
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::Duration;

/// The CPU utilisation above which `--measure` asks before it runs. It is low, because the benchmarks load
/// every CPU: they slow any other work, and that work spoils their figures.
const BUSY_CPU_SHARE: f64 = 0.1;
const EXAMPLES: &str = "Examples:
  cachelens host
  cachelens host --generation genx --setting fabric_mhz=1333 --setting memory_mhz=1467
  cachelens host --measure --label sme=on -o sme-on.clens --html host.html";

/// Show this host's topology, generation and settings, or measure its memory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Measure latency and bandwidth. This fills the caches and the memory bus, and asks first on a busy host
    #[arg(long)]
    measure: bool,
    /// Go ahead without asking
    #[arg(short, long)]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one page that needs no network
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Also store the result as a recording, for `compare` and `report`
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the recording if it exists
    #[arg(long, requires = "output")]
    force: bool,
    /// Describe another host, from a copy of its /sys and /proc under this folder
    #[arg(long, value_name = "DIR", conflicts_with = "measure")]
    root: Option<PathBuf>,
    #[command(flatten)]
    description: DescriptionArgs,
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let machine = args.root.as_deref().map_or_else(Machine::this, Machine::at);
    ensure!(
        !machine.online_cpus().is_empty(),
        "can't read {}; --root takes a folder with sys/ and proc/ in it",
        machine.path("sys/devices/system/cpu/online").display()
    );
    let mut meta =
        Meta { program: "memory".into(), ..args.description.meta(machine.describe(profiles), profiles)? };
    let writer = args.output.as_deref().map(|path| Writer::create(path, args.force)).transpose()?;
    meta.memory = args.measure.then(|| measure(&machine, &meta.host, args.yes)).transpose()?;
    let report = HostReport::new(meta.host.clone(), meta.memory.as_ref(), profiles);
    if let Some(mut writer) = writer {
        writer.write(&Batch { meta: Some(meta), last: true, ..Batch::default() })?;
        writer.keep()?;
        say(&format!("wrote {}", writer.path().display()));
    }
    if let Some(path) = &args.html {
        save(path, render::host::document(&report).html()?.as_bytes())?;
    }
    if args.json { print_json(&report) } else { print_document(&render::host::document(&report)) }
}

fn measure(machine: &Machine, host: &Host, yes: bool) -> Result<MemoryBench> {
    if let Some(busy) = machine.busy_share(Duration::from_millis(500)).filter(|&busy| busy > BUSY_CPU_SHARE) {
        say(&format!(
            "This host is {} busy. Measuring takes {} of memory, empties the caches and fills the memory bus from every CPU.\n\
             Its other work will run slower, and will spoil the figures.",
            percent(busy),
            bytes(measure::bytes_needed(host) as f64)
        ));
        confirm(yes)?;
    }
    measure::run(machine, host, progress)
}
