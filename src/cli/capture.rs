//! Defines the flags that say what to measure, which `record`, `sensitivity`, `top` and `agent` share, and
//! makes a `Recorder` from them. The target is the program being profiled.

use super::output::warn;
use super::target::TargetArgs;
use crate::capture::{
    Allowance, CacheWork, EventOptions, Experimenter, Options, Rate, Recorder, Watcher, check_watchpoints,
};
use crate::host::{Machine, kernel};
use crate::model::units::key;
use crate::model::{Budget, Host, Meta, Method, Setting, did_you_mean};
use crate::profiles::Profiles;
use anyhow::Result;
use clap::value_parser;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

/// The default limit on cachelens's overhead, as a share of the target's CPU time. It is meant to be low
/// enough to leave on in production, and `cargo xtask bench` measures the overhead that results.
const DEFAULT_BUDGET: f64 = 0.01;

#[derive(clap::Args)]
pub struct CaptureArgs {
    /// Samples a second, on each CPU [default: 99, or fewer to keep within the budget]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = value_parser!(u64).range(1..1 << 31))]
    frequency: Option<u64>,
    /// Events between samples
    #[arg(short = 'c', long, conflicts_with = "frequency", value_parser = value_parser!(u64).range(1..1 << 62))]
    period: Option<u64>,
    /// Sample stacks on this event as well as on CPU time, in place of the CPU's default events. `off-cpu` samples waits
    #[arg(short, long)]
    event: Vec<String>,
    /// Charge this counter to requests, beside the CPU's default counters
    #[arg(long, value_name = "EVENT")]
    count: Vec<String>,
    #[command(flatten)]
    description: DescriptionArgs,
    /// A folder with .build-id/ in it, for debug files that are not in /usr/lib/debug
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// Leave DWARF unread. This saves memory on a large debug build, and inlined functions go unnamed
    #[arg(long)]
    names_only: bool,
    #[command(flatten)]
    pub target: TargetArgs,
}

/// What the user knows about the host and the run, and cachelens can't read.
#[derive(clap::Args)]
pub struct DescriptionArgs {
    /// A label to keep with the recording
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// The host's name, where this process has another, as in a pod
    #[arg(long, value_name = "NAME")]
    host_name: Option<String>,
    /// The host's generation, where its CPU does not tell
    #[arg(long, value_name = "NAME")]
    generation: Option<String>,
    /// A setting of the host that another tool showed, like fabric_mhz=1333
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
    setting: Vec<(String, Setting)>,
}

impl DescriptionArgs {
    /// Makes the metadata of a recording that starts now, from `host` and these flags.
    pub fn meta(&self, mut host: Host, profiles: &Profiles) -> Result<Meta> {
        if let Some(name) = &self.generation {
            host.generation = Some(profiles.generation(name)?.name.clone());
        }
        host.name = self.host_name.clone().unwrap_or(host.name);
        host.settings.extend(self.setting.iter().cloned());
        Ok(Meta { host, labels: self.label.iter().cloned().collect(), ..Meta::fresh() })
    }
}

fn parse_setting(text: &str) -> Result<(String, Setting), String> {
    let pair = text.split_once('=').filter(|(_, value)| !value.trim().is_empty());
    let (name, value) = pair
        .map(|(name, value)| (key(name), value.trim()))
        .ok_or("write it as NAME=VALUE, like fabric_mhz=1333")?;
    if !Setting::NAMES.contains(&name.as_str()) {
        return Err(format!("unknown setting `{name}`; {}", did_you_mean(&name, Setting::NAMES)));
    }
    if (name.ends_with("_mhz") || name.ends_with("_watts")) && value.parse::<f64>().is_err() {
        return Err(format!("`{name}` is a bare number, without its unit"));
    }
    Ok((name, Setting::given(value)))
}

/// A limit on overhead, as a share of the target's CPU time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Off,
    Share(f64),
}

#[derive(clap::Args)]
pub struct BudgetArgs {
    /// The most that cachelens may cost, as a share of the target's CPU time. `off` probes every request [default: 1%]
    #[arg(long, value_name = "PERCENT|off", value_parser = parse_limit)]
    budget: Option<Limit>,
}

impl BudgetArgs {
    /// The budget while `sensitivity` uses watchpoints: the default share, all of it for the request probes.
    pub const FOR_PROBES: BudgetArgs = BudgetArgs { budget: None };
}

/// The flag with which an ordinary recording takes the miss curve too.
#[derive(clap::Args)]
pub struct CurveArgs {
    /// Take the miss curve too, with debug registers and half of the budget. It pauses nothing, and needs minutes or many workers
    #[arg(long)]
    pub miss_curve: bool,
}

impl CurveArgs {
    /// With `--miss-curve`, sets up the hardware watchpoints on sampled cache lines that measure the curve.
    pub fn watch(&self, budget: &BudgetArgs, target: &TargetArgs) -> Result<Option<Experimenter>> {
        if !self.miss_curve {
            return Ok(None);
        }
        kernel::check_host(&Machine::this())?;
        check_watchpoints(target.selection().processes()?)
            .map_err(|why| why.within("can't take the miss curve"))?;
        let allowance = match budget.budget.unwrap_or(Limit::Share(DEFAULT_BUDGET)) {
            Limit::Share(share) => {
                Allowance { share: CacheWork::MissCurve.share_of_budget() * share, is_of_budget: true }
            }
            Limit::Off => Allowance { share: f64::INFINITY, is_of_budget: false },
        };
        Ok(Some(Experimenter::new(Method::Watch, Ok(Watcher::new(allowance)?), None)))
    }
}

/// The settings of a recording that each command decides for itself, beside the shared flags.
pub struct Purpose<'a> {
    /// The overhead budget's flag, or `None` to record with no budget.
    pub budget: Option<&'a BudgetArgs>,
    pub duration: Option<Duration>,
    /// What watches the target's memory or takes its cache away during the recording, if anything does.
    pub experimenter: Option<Experimenter>,
    /// Whether the recording is made only for a cache experiment, so that its request costs are unreliable.
    pub is_experiment: bool,
}

/// Returns a flag that is set when any of these signals arrives.
pub fn signal_flag(signals: &[i32]) -> Result<Arc<AtomicBool>> {
    let flag = Arc::default();
    for &signal in signals {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

impl CaptureArgs {
    /// Validates the flags that can be checked before the target is running.
    pub fn check(&self, profiles: &Profiles) -> Result<()> {
        self.description
            .meta(Host::default(), profiles)
            .and(self.target.proxy(profiles))
            .and(self.target.routes())
            .map(drop)
    }

    /// Validates the flags, checks that the target exists, and makes a recorder that has not yet started.
    pub fn prepare(
        &self,
        host: Host,
        purpose: Purpose,
        interrupted: Arc<AtomicBool>,
        profiles: &Profiles,
    ) -> Result<Recorder> {
        let meta = self.description.meta(host, profiles)?;
        let rate = self.frequency.map(Rate::Frequency).or(self.period.map(Rate::Period));
        let wanted = EventOptions {
            sample: split_events(&self.event),
            count: split_events(&self.count),
            rate,
            cache_work: match purpose.experimenter {
                None => CacheWork::Nothing,
                Some(_) if purpose.is_experiment => CacheWork::Experiment,
                Some(_) => CacheWork::MissCurve,
            },
        };
        let budget = purpose.budget.and_then(|args| match args.budget {
            None => {
                let covers_sampling = !wanted.chooses_sampling() && !purpose.is_experiment;
                Some(Budget { share: DEFAULT_BUDGET, covers_sampling })
            }
            Some(Limit::Share(share)) => Some(Budget { share, covers_sampling: true }),
            Some(Limit::Off) => None,
        });
        let options = Options {
            selection: self.target.selection(),
            wanted,
            proxy: self.target.proxy(profiles)?,
            routes: self.target.routes()?,
            uprobes_only: self.target.uprobes,
            names_only: self.names_only,
            debug_dirs: self.debug_dir.clone(),
            budget,
            duration: purpose.duration,
            window: None,
        };
        options.selection.processes()?;
        kernel::usercopy_risk(&Machine::this()).iter().for_each(|risk| warn(&risk.to_string()));
        Recorder::prepare(options, meta, purpose.experimenter, interrupted, profiles)
    }
}

/// Reads a percentage or `off`. A bare number could be a share or a percentage, so it is refused.
pub fn parse_limit(text: &str) -> Result<Limit, &'static str> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(Limit::Off);
    }
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|&percent| percent > 0.0 && percent <= 100.0);
    percent
        .map(|percent| Limit::Share(percent / 100.0))
        .ok_or("write a percentage above 0 and up to 100, like 1% or 0.5%, or `off`")
}

pub fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE, like build=v2")
}

/// Reads a time such as `30s`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration.filter(|time| !time.is_zero()).ok_or("write a time above zero, like 30s, 500ms or 2m")
}

/// Splits lists of events at their commas, except those inside `pmu/…/`.
fn split_events(lists: &[String]) -> Vec<String> {
    let split = |list: &String| {
        let mut inside_pmu = false;
        let parts = list.split(|c| {
            inside_pmu ^= c == '/';
            c == ',' && !inside_pmu
        });
        parts.map(|name| name.trim().to_owned()).collect::<Vec<_>>()
    };
    lists.iter().flat_map(split).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_part_events_except_inside_a_pmu() {
        assert_eq!(
            split_events(&["cs, cpu/event=1,umask=2/u,faults".into()]),
            ["cs", "cpu/event=1,umask=2/u", "faults"]
        );
    }

    #[test]
    fn durations_parse_as_typed() {
        for text in ["90", "90s", "1.5m", "1m 30s", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert!(["0", "-1", "soon", "", "nan"].iter().all(|text| parse_duration(text).is_err()));
    }

    #[test]
    fn a_budget_needs_its_percent_sign() {
        assert_eq!(
            ["2%", " 0.5 % ", "OFF"].map(parse_limit),
            [Ok(Limit::Share(0.02)), Ok(Limit::Share(0.005)), Ok(Limit::Off)]
        );
        assert!(["1", "0.01", "0%", "-1%", "101%", "nan%", ""].iter().all(|text| parse_limit(text).is_err()));
    }
}
