//! How much of a request's cost depends on cache, and what that means for each host generation.

mod allocation;
mod calibration;
mod curve;
mod eviction;
mod footprint;
pub(super) mod gains;
mod projection;
mod recovery;
mod rounds;
#[cfg(test)]
mod tests;

pub use projection::{Basis, GenerationCost};

use crate::model::{Estimate, Latency, Method, Observation, Recording};
use crate::profiles::Profiles;
use curve::Fits;
use gains::{FunctionGain, Gains};
use rounds::Rounds;
use schemars::JsonSchema;
use serde::Serialize;

const CURVE_POINTS: i32 = 16;
/// Data this small stays in L1 on any host, and our own probes bring about as much with them.
const TRIVIAL_BYTES: f64 = 64.0 * 1024.0;
/// The least share of a request's time on misses at which it has already lost its cache.
const MISSING_SHARE: f64 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Measured,
    Inconclusive,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Finding {
    Sensitive,
    Insensitive,
    AlreadyMissing,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Point {
    pub cache_bytes: u64,
    pub cost_ratio: Estimate,
}

/// The working set in bytes, by each measure that there was.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Sizes {
    /// Too small for prefetched data.
    pub by_time: Option<f64>,
    pub by_fills: Option<f64>,
    /// Without the kernel's data.
    pub by_survey: Option<f64>,
    /// Without the kernel's data, and too large for sparse data.
    pub by_pages: Option<f64>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct RouteSensitivity {
    pub route: String,
    /// Of all requests.
    pub share: f64,
    /// With the cache that it had, and without the probes' share.
    pub warm_cpu_ns: f64,
    pub cold_ratio: Estimate,
    pub generations: Vec<GenerationCost>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Sensitivity {
    pub status: Status,
    /// Why it is inconclusive.
    pub reason: Option<String>,
    pub method: Method,
    pub finding: Option<Finding>,
    /// With resctrl, the cost with the fewest ways.
    pub cold_ratio: Option<Estimate>,
    pub working_set_bytes: Option<Estimate>,
    pub sizes: Sizes,
    /// What this host really gave, however much it advertises.
    pub host_cache_bytes: Option<Estimate>,
    /// Those whose data the sizes add together.
    pub threads: Option<u32>,
    /// The share of a request's time that goes on misses with nothing taken away, at least.
    pub missing_share: Option<f64>,
    pub curve: Vec<Point>,
    pub generations: Vec<GenerationCost>,
    pub assumptions: Vec<&'static str>,
    /// Those that use the most CPU come first.
    pub routes: Vec<RouteSensitivity>,
    /// Those that gain the most time come first.
    pub functions: Vec<FunctionGain>,
    pub miss_penalty_ns: Option<f64>,
    pub rounds: Rounds,
    /// Of the recording that was disturbed the most.
    pub latency: Latency,
    pub caveats: Vec<String>,
}

/// What either method finds.
struct Measured<'r> {
    fits: Fits<'r>,
    sizes: Sizes,
    /// Whether anything but time limits its sizes from above.
    bounded: bool,
    host_cache: Option<Estimate>,
    /// Whether all that it touches fits in that, so that more would not help.
    fits_host: bool,
    best_case: Option<f64>,
    threads: f64,
}

impl Sensitivity {
    /// Pools the experiments, or only those by resctrl if there are any. None if there was no experiment.
    pub fn of(recordings: &[&Recording], profiles: &Profiles) -> Option<Sensitivity> {
        let by = |method| {
            let made = |recording: &&Recording| {
                recording.meta.experiment.as_ref().is_some_and(|e| e.method == method)
            };
            Some((method, recordings.iter().copied().filter(made).collect::<Vec<_>>()))
                .filter(|found| !found.1.is_empty())
        };
        let (method, recordings) = by(Method::Resctrl).or_else(|| by(Method::Evict))?;
        let (gains, mut rounds) = (Gains::of(&recordings, |_, _| true), Rounds::default());
        for observation in recordings.iter().flat_map(|recording| &recording.observations) {
            if let Observation::Pages { pause_ns, .. } = observation {
                rounds.add_pause(*pause_ns);
            }
        }
        let measured = match method {
            Method::Evict => eviction::measure(&recordings, gains.kernel_share(), &mut rounds),
            Method::Resctrl => allocation::measure(&recordings, &mut rounds),
        };
        let latencies =
            recordings.iter().filter_map(|recording| Some(&recording.meta.experiment.as_ref()?.latency));
        let latency = latencies.max_by_key(|latency| latency.worst_ns)?.clone();
        let stopped =
            |_| "it stopped early at --max-latency; raise that, or take load off the host".to_owned();
        let doubt =
            rounds.doubt(method).or_else(|| measured.is_none().then(|| "no curve fits the rounds".into()));
        let mut result = Sensitivity {
            status: Status::Inconclusive,
            reason: if latency.passed_limit() { doubt.map(stopped) } else { doubt },
            method,
            finding: None,
            cold_ratio: None,
            working_set_bytes: None,
            sizes: Sizes::default(),
            host_cache_bytes: None,
            threads: None,
            missing_share: None,
            curve: Vec::new(),
            generations: Vec::new(),
            assumptions: Vec::new(),
            routes: Vec::new(),
            functions: Vec::new(),
            miss_penalty_ns: None,
            rounds,
            latency,
            caveats: Vec::new(),
        };
        if let Some(measured) = measured.filter(|_| result.reason.is_none()) {
            result.functions = gains.top();
            result.describe(measured, profiles);
        }
        Some(result)
    }

    fn describe(&mut self, measured: Measured, profiles: &Profiles) -> Option<()> {
        let (fits, best) = (&measured.fits, &measured.fits.best);
        let (cold, size) = (fits.cold_ratio(None)?, fits.estimate(|fit, side| Some(fit.working_set[side]))?);
        let largest = size.high.max(256.0 * 1024.0);
        let sizes = (1 - CURVE_POINTS..=0).map(|step| (largest * 2f64.powf(f64::from(step) / 3.0)).ceil());
        // Below its smallest step, resctrl measured nothing.
        let sizes = sizes.filter(|&bytes| self.method == Method::Evict || bytes >= best.least_bytes);
        self.curve = sizes
            .filter_map(|bytes| Some(Point { cache_bytes: bytes as u64, cost_ratio: fits.at(None, bytes)? }))
            .collect();
        self.generations = projection::project(&measured, None, &profiles.generations);
        self.assumptions = projection::ASSUMPTIONS.into();
        for (&route, response) in &best.routes {
            self.routes.push(RouteSensitivity {
                route: route.into(),
                share: response.share,
                warm_cpu_ns: response.warm_ns,
                cold_ratio: fits.cold_ratio(Some(route))?,
                generations: projection::project(&measured, Some(route), &profiles.generations),
            });
        }
        self.routes.sort_by(|a, b| (b.share * b.warm_cpu_ns).total_cmp(&(a.share * a.warm_cpu_ns)));
        self.finding = self.find(&measured, cold, size);
        if !measured.bounded {
            self.caveats.push(
                "Sizes are inferred from time, so data that the CPU prefetches reads far too small.".into(),
            );
        }
        if !best.levelled && self.finding == Some(Finding::Sensitive) {
            self.caveats.push(
                "Cost was still falling where the experiment ended, so the working set is larger.".into(),
            );
        }
        (self.status, self.cold_ratio, self.working_set_bytes) = (Status::Measured, Some(cold), Some(size));
        (self.miss_penalty_ns, self.missing_share) = (best.penalty_ns, best.missing_share);
        (self.host_cache_bytes, self.threads) = (measured.host_cache, Some(measured.threads as u32));
        self.sizes = measured.sizes;
        Some(())
    }

    fn find(&self, measured: &Measured, cold: Estimate, size: Estimate) -> Option<Finding> {
        let missing = measured.fits.best.missing_share;
        // A flat curve from resctrl is the same for a process that needs no L3 and for one that overflows it.
        let may_overflow = self.method == Method::Resctrl && missing.is_none() && !measured.fits_host;
        if missing >= Some(MISSING_SHARE) {
            Some(Finding::AlreadyMissing)
        } else if self.method == Method::Evict && measured.bounded && size.high <= TRIVIAL_BYTES {
            Some(Finding::Insensitive)
        } else if cold.value >= 1.15 && cold.low > 1.05 {
            Some(Finding::Sensitive)
        } else {
            (cold.high < 1.25 && !may_overflow).then_some(Finding::Insensitive)
        }
    }
}
