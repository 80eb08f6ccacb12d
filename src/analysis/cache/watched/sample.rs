//! Combines a stratified sample of cache lines into one footprint, and resamples it for the intervals.
//!
//! The *footprint* is the distinct bytes touched in a given CPU time, on a grid of time *steps*. The *survey*
//! times reads of sampled lines, and sorts them into *strata* by how often they were in cache. A *watch* then
//! sets watchpoints on one line, and notes its first *touch*.
//!
//! Of the strata, `Cached` lines were in cache at the survey's first read, `Stray` ones at only one of its
//! later reads, and `Cold` ones never. `Kept` lines may have stayed in cache because the survey read them.

use super::fit::{Fit, Observed};
use super::footprint::{Footprint, TIMES_NS, step_at};
use super::recapture::{InUse, Recapture};
use super::stratum::{Overlooked, StratumSample, sums_by_step};
use crate::analysis::statistics::{effective_count, ratio};
use crate::model::{Stratum, WatchedLine};
use statrs::distribution::{DiscreteCDF, Poisson};

/// Touches count only up to the last step that this many watches lasted through. Beyond that, a single touch
/// would stand for too much memory.
const MIN_WATCHES: f64 = 5.0;
/// The fitted footprint is extrapolated this many steps further, which is one doubling of time.
const EXTRAPOLATED_STEPS: usize = 4;
/// Bounds the unseen data in a stratum that looks cold, as a share of all the data that was found in use. The
/// value is a judgement: a larger one widens the interval of every program with a large heap.
const UNSEEN_SHARE_OF_FOUND: f64 = 0.1;
/// Adds to that bound this multiple of the data estimated to be in use in the cold stratum. Capture and
/// recapture reads low when lines are not all equally easy to find.
const UNSEEN_MULTIPLE_OF_COLD: f64 = 1.0;
/// The significance level at which the cold stratum's touches reject its capture-recapture estimate.
const SIGNIFICANCE_LEVEL: f64 = 0.05;

/// The bytes that each stratum adds in each step.
type Growth = [Vec<f64>; Stratum::COUNT];

/// A line's weight in the Bayesian bootstrap, which is random with a mean of 1.
pub fn bootstrap_weight(random: &mut fastrand::Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

pub struct LineSample {
    strata: [StratumSample; Stratum::COUNT],
    /// For each step, the number of watches of any stratum that lasted through it.
    watches: Vec<f64>,
    /// The effective sample size: the number of equally weighted touches that would be as precise.
    pub effective_touches: f64,
    /// The capture-recapture estimate of the lines in use that the survey never found in cache. It is `None`
    /// if the survey found too little, or if the watches of the cold stratum refute it.
    recapture: Option<Recapture>,
    /// The fit to the lines as they are. Each resample's fit starts from it.
    fit: Fit,
}

/// One estimate from a resample of the lines.
pub struct Resampled {
    pub all: Footprint,
    /// The footprint of the lines that the survey's first read did not find in this host's cache.
    pub uncached: Footprint,
    /// The footprint of data that could also be in use, in strata that were watched too little to show it.
    pub overlooked: Footprint,
    /// The working set of the overlooked data, which may be reused far more slowly than the data that was
    /// seen.
    pub overlooked_bytes: f64,
}

impl LineSample {
    /// Returns `None` if too few lines were watched for any footprint.
    pub fn of(lines: &[&WatchedLine]) -> Option<LineSample> {
        let mut watches = sums_by_step(lines, TIMES_NS.len(), |_| 1.0);
        watches.truncate(
            Some(watches.partition_point(|&count| count >= MIN_WATCHES)).filter(|&steps| steps > 0)?,
        );
        let strata = Stratum::ALL.map(|stratum| StratumSample::of(stratum, lines, watches.len()));
        let mut sample =
            LineSample { strata, watches, effective_touches: 0.0, recapture: None, fit: Fit::of(&[]) };
        let in_use = |line: &&WatchedLine| {
            let bytes = sample.bytes_of_touch(line)?;
            Some(InUse { hits: line.hits, bytes, waited_ns: line.touches_ns[0] as f64 })
        };
        let recapture = Recapture::of(lines.iter().filter_map(in_use).collect());
        sample.recapture = recapture.filter(|recapture| !sample.refutes(recapture));

        let watched = Stratum::ALL
            .into_iter()
            .filter(|&stratum| stratum != Stratum::Cold || sample.recapture.is_none());
        let weights = watched.map(|stratum| &sample.strata[stratum as usize]).flat_map(|stratum_sample| {
            stratum_sample.touches().map(|step| {
                stratum_sample.bytes[step] * sample.watches[step] / stratum_sample.watches[step] as f64
            })
        });
        sample.effective_touches = effective_count(weights.collect::<Vec<_>>().into_iter());
        sample.fit = Fit::of(&sample.observed(&sample.growth(|| 1.0)));
        Some(sample)
    }

    /// Whether the cold stratum had too many touches to hold only what the survey would have missed by
    /// chance.
    fn refutes(&self, recapture: &Recapture) -> bool {
        let found = |stratum: Stratum| self.strata[stratum as usize].growth(|| 1.0).iter().sum::<f64>();
        let touches = self.strata[Stratum::Cold as usize].touches().count() as u64;
        let expected = touches as f64 * found(Stratum::Stray) * recapture.missed_per_stray(|| 1.0)
            / found(Stratum::Cold);
        touches > 0
            && Poisson::new(expected).ok().is_none_or(|count| count.sf(touches - 1) < SIGNIFICANCE_LEVEL)
    }

    /// The bytes that each stratum adds in each step. With a capture-recapture estimate, the cold stratum's
    /// are scaled from those of `Stratum::Stray`, the lines that the survey found in cache only once.
    fn growth(&self, mut line_weight: impl FnMut() -> f64) -> Growth {
        let mut growth = self.strata.each_ref().map(|stratum_sample| stratum_sample.growth(&mut line_weight));
        if let Some(missed) = self.recapture.as_ref().map(|found| found.missed_per_stray(line_weight)) {
            growth[Stratum::Cold as usize] =
                growth[Stratum::Stray as usize].iter().map(|bytes| bytes * missed).collect();
        }
        growth
    }

    pub fn resident_bytes(&self) -> f64 {
        self.strata.iter().map(|stratum| stratum.bytes[0]).sum()
    }

    /// The bytes that a line's first touch adds to the footprint, if that came before the footprint's end.
    pub fn bytes_of_touch(&self, line: &WatchedLine) -> Option<f64> {
        let stratum_sample = &self.strata[line.stratum as usize];
        let step = step_at(*line.touches_ns.first()? as f64);
        ratio(*stratum_sample.bytes.get(step)?, stratum_sample.watches[step] as f64)
    }

    /// Sums the strata into the fit's input. A stratum that no watch covered in a step is taken to have grown
    /// as the others did.
    fn observed(&self, growth: &Growth) -> Vec<Observed> {
        let found = growth.each_ref().map(|steps| steps.iter().sum::<f64>());
        let in_step = |(step, watches): (usize, &f64)| {
            let covered =
                self.strata.iter().zip(found).filter(|(stratum_sample, _)| stratum_sample.watches[step] > 0);
            let coverage = ratio(covered.map(|(_, bytes)| bytes).sum(), found.iter().sum()).unwrap_or(1.0);
            let bytes = ratio(growth.iter().map(|steps| steps[step]).sum(), coverage).unwrap_or(0.0);
            Observed { bytes, touches_per_byte: watches * coverage }
        };
        let mut observed: Vec<Observed> = self.watches.iter().enumerate().map(in_step).collect();
        let unscaled: f64 = observed.iter().map(|seen| seen.bytes * seen.touches_per_byte).sum();
        let scale = ratio(self.effective_touches, unscaled).unwrap_or(0.0);
        observed.iter_mut().for_each(|seen| seen.touches_per_byte *= scale);
        observed
    }

    /// For each step, the touches that a byte which is first touched then is expected to give.
    pub fn touches_per_byte(&self) -> Vec<f64> {
        self.observed(&self.growth(|| 1.0)).iter().map(|seen| seen.touches_per_byte).collect()
    }

    /// Resamples the lines by the Bayesian bootstrap.
    pub fn resample(&self, random: &mut fastrand::Rng) -> Resampled {
        let growth = self.growth(|| bootstrap_weight(random));
        let observed = self.observed(&growth);
        let steps = (self.watches.len() + EXTRAPOLATED_STEPS).min(TIMES_NS.len());
        let without_cached =
            |(seen, cached): (&Observed, &f64)| Observed { bytes: seen.bytes - cached, ..*seen };
        let uncached: Vec<_> =
            observed.iter().zip(&growth[Stratum::Cached as usize]).map(without_cached).collect();
        let fit = self.fit.refitted(&observed);
        let overlooked = self.overlooked(growth.map(|steps| steps.iter().sum()), TIMES_NS[steps - 1], random);
        Resampled {
            all: fit.footprint(steps),
            uncached: fit.resized(&uncached).footprint(steps),
            overlooked: Footprint::from_fn(steps, |ns| overlooked.iter().map(|part| part.bytes_at(ns)).sum()),
            overlooked_bytes: overlooked.iter().map(|part| part.working_set_bytes()).sum(),
        }
    }

    /// Draws the data that could be in use unseen in each stratum. The strata that look cold can be far too
    /// large to rule out by watching, so they are also capped where there is a capture-recapture estimate.
    fn overlooked(
        &self,
        found: [f64; Stratum::COUNT],
        end_ns: f64,
        random: &mut fastrand::Rng,
    ) -> [Overlooked; Stratum::COUNT] {
        let most_bytes = UNSEEN_SHARE_OF_FOUND * found.iter().sum::<f64>()
            + UNSEEN_MULTIPLE_OF_COLD * found[Stratum::Cold as usize];
        let bound_bytes = if self.recapture.is_some() { most_bytes * random.f64() } else { f64::INFINITY };
        Stratum::ALL.map(|stratum| {
            let more = self.strata[stratum as usize].overlooked(found[stratum as usize], random);
            let looks_cold = matches!(stratum, Stratum::Kept | Stratum::Cold);
            let claimed_bytes = more.bytes_at(end_ns).max(more.working_set_bytes());
            more.scaled(
                ratio(bound_bytes, claimed_bytes).filter(|_| looks_cold).map_or(1.0, |share| share.min(1.0)),
            )
        })
    }
}
