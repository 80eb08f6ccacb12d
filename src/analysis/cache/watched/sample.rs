//! Joins the strata into one footprint, as often as the intervals need.

use super::fit::{Fit, Observed};
use super::footprint::{Footprint, TIMES_NS, step_at};
use super::recapture::{InUse, Recapture};
use super::stratum::{Overlooked, StratumSample, sums_by_step};
use crate::analysis::statistics::{effective_count, ratio};
use crate::model::{Stratum, WatchedLine};
use statrs::distribution::{DiscreteCDF, Poisson};

/// Touches count up to the last time that this many watches reached.
const FEWEST_WATCHES: f64 = 5.0;
/// The fit is followed for one doubling of time beyond that.
const STEPS_BEYOND: usize = 4;
/// The strata that look cold may hold up to this much more for each byte that the survey found elsewhere,
const MOST_UNFOUND: f64 = 0.1;
/// and up to this many times what it is known to have missed, since lines are not all equally easy to find.
const MOST_UNEVEN: f64 = 1.0;
/// The survey's account of the cold stratum stands unless the touches seen there are less likely than this.
const REFUTED: f64 = 0.05;

/// The bytes that each stratum adds in each step.
type Growth = [Vec<f64>; Stratum::COUNT];

pub struct LineSample {
    strata: [StratumSample; Stratum::COUNT],
    /// For each step, the watches of any stratum that lasted through it.
    watches: Vec<f64>,
    /// As many touches of equal weight would be as precise as those that were seen.
    pub effective_touches: f64,
    /// None where the survey can't tell what it missed, or the watches of the cold stratum show more than that.
    recapture: Option<Recapture>,
    /// The fit to the lines as they are. Each resample's fit starts from it.
    fit: Fit,
}

/// One estimate from a resample of the lines.
pub struct Resampled {
    pub all: Footprint,
    /// The footprint of the lines that the survey's first read did not find in this host's cache.
    pub uncached: Footprint,
    /// What could be in use besides, in strata that were watched too little to show it.
    pub overlooked: Footprint,
    /// The working set of that. It may be reused far more slowly than the data that was seen.
    pub overlooked_bytes: f64,
}

impl LineSample {
    /// Returns `None` if too few lines were watched for any footprint.
    pub fn of(lines: &[&WatchedLine]) -> Option<LineSample> {
        let mut watches = sums_by_step(lines, TIMES_NS.len(), |_| 1.0);
        watches.truncate(
            Some(watches.partition_point(|&count| count >= FEWEST_WATCHES)).filter(|&steps| steps > 0)?,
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
        let weights = watched.map(|stratum| &sample.strata[stratum as usize]).flat_map(|own| {
            own.touches().map(|step| own.bytes[step] * sample.watches[step] / own.watches[step] as f64)
        });
        sample.effective_touches = effective_count(weights.collect::<Vec<_>>().into_iter());
        sample.fit = Fit::of(&sample.observed(&sample.growth(|| 1.0)));
        Some(sample)
    }

    /// Whether the cold stratum had too many touches to hold only what the survey would have missed by chance.
    fn refutes(&self, recapture: &Recapture) -> bool {
        let found = |stratum: Stratum| self.strata[stratum as usize].growth(|| 1.0).iter().sum::<f64>();
        let touches = self.strata[Stratum::Cold as usize].touches().count() as u64;
        let expected = touches as f64 * found(Stratum::Stray) * recapture.missed_for_a_stray(|| 1.0)
            / found(Stratum::Cold);
        touches > 0 && Poisson::new(expected).ok().is_none_or(|count| count.sf(touches - 1) < REFUTED)
    }

    fn growth(&self, mut weight_of_a_line: impl FnMut() -> f64) -> Growth {
        let mut growth = self.strata.each_ref().map(|own| own.growth(&mut weight_of_a_line));
        if let Some(missed) = self.recapture.as_ref().map(|found| found.missed_for_a_stray(weight_of_a_line))
        {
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
        let own = &self.strata[line.stratum as usize];
        let step = step_at(*line.touches_ns.first()? as f64);
        ratio(*own.bytes.get(step)?, own.watches[step] as f64)
    }

    /// A stratum that no watch covered in a step is taken to have grown as the others did.
    fn observed(&self, growth: &Growth) -> Vec<Observed> {
        let found = growth.each_ref().map(|steps| steps.iter().sum::<f64>());
        let in_step = |(step, watches): (usize, &f64)| {
            let covered = self.strata.iter().zip(found).filter(|(own, _)| own.watches[step] > 0);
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

    /// Resamples by the Bayesian bootstrap, which gives each line a random weight with a mean of 1.
    pub fn resample(&self, random: &mut fastrand::Rng) -> Resampled {
        let growth = self.growth(|| -(1.0 - random.f64()).ln());
        let observed = self.observed(&growth);
        let steps = (self.watches.len() + STEPS_BEYOND).min(TIMES_NS.len());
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

    /// The strata that look cold can be far too large to rule out by watching, so a survey that works bounds them too.
    fn overlooked(
        &self,
        found: [f64; Stratum::COUNT],
        end_ns: f64,
        random: &mut fastrand::Rng,
    ) -> [Overlooked; Stratum::COUNT] {
        let most_bytes =
            MOST_UNFOUND * found.iter().sum::<f64>() + MOST_UNEVEN * found[Stratum::Cold as usize];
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
