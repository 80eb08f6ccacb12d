//! Estimates, by capture and recapture, the cache lines in use that the survey never found in cache.
//!
//! The *survey* times `SURVEY_PASSES` reads of each sampled line, and a *hit* is a read that found the line
//! in cache. A small hot set that is scattered through a large heap may be in cache only a tenth of the time,
//! so some of its lines get no hit. They are too rare among the cold lines for watchpoints to find. But a
//! line's number of hits is binomial, so the lines with a few hits say how many had none.

use crate::analysis::statistics::{median, ratio};
use crate::model::SURVEY_PASSES;

/// Lines with more hits than this are left out, since they are hotter than the lines that get none. A higher
/// limit would use more lines, but bias the estimate downwards.
const MAX_HITS: u8 = 4;
/// If more than this share of the memory in use had one hit or none, the survey may have missed much, and the
/// estimate needs `MIN_RECAPTURED` lines. The share is a judgement.
const MAX_SELDOM_FOUND_SHARE: f64 = 0.25;
/// The lines with 2 to `MAX_HITS` hits that such an estimate needs. With ten, an interval can still miss the
/// true size.
const MIN_RECAPTURED: usize = 20;
/// A line that is touched this many times sooner than the median line with one hit or none is left out, as
/// hotter. The factor is wide because waits scatter even among equally hot lines.
const HOTTER_WAIT_FACTOR: f64 = 4.0;

/// A line that had a watchpoint and was touched.
#[derive(Clone, Copy)]
pub struct InUse {
    /// The number of the survey's reads that found the line in cache.
    pub hits: u8,
    /// The memory that the line stands for in the sample.
    pub bytes: f64,
    /// The CPU time from setting the watchpoint to the first touch.
    pub waited_ns: f64,
}

/// The lines that are reused about as slowly as those that the survey misses.
pub struct Recapture(Vec<InUse>);

impl Recapture {
    /// Returns `None` if the survey found too few lines repeatedly to estimate how many it missed.
    pub fn of(mut lines: Vec<InUse>) -> Option<Recapture> {
        let seldom_found = || lines.iter().filter(|line| line.hits <= 1);
        let share_seldom_found =
            ratio(seldom_found().map(|line| line.bytes).sum(), lines.iter().map(|line| line.bytes).sum())?;
        if share_seldom_found <= MAX_SELDOM_FOUND_SHARE {
            return lines.iter().any(|line| line.hits > 1).then_some(Recapture(lines));
        }
        let median_wait_ns = median(seldom_found().map(|line| line.waited_ns))?;
        lines.retain(|line| HOTTER_WAIT_FACTOR * line.waited_ns >= median_wait_ns);
        let recaptured = lines.iter().filter(|line| (2..=MAX_HITS).contains(&line.hits)).count();
        (recaptured >= MIN_RECAPTURED).then_some(Recapture(lines))
    }

    /// The number of lines in use that had no hit, for each *stray*: a line whose only hit came after the
    /// first read. `line_weight` gives each line's bootstrap weight.
    pub fn missed_per_stray(&self, mut line_weight: impl FnMut() -> f64) -> f64 {
        // With n reads and odds r of a hit, (k + 1) times the lines with k + 1 hits is r (n - k) times the
        // lines with k hits. Summing each side over k estimates r.
        let (mut odds_numerator, mut odds_denominator) = (0.0, 0.0);
        for &InUse { hits, bytes, .. } in &self.0 {
            let bytes = bytes * line_weight();
            if (2..=MAX_HITS).contains(&hits) {
                odds_numerator += f64::from(hits) * bytes;
            }
            if (1..MAX_HITS).contains(&hits) {
                odds_denominator += f64::from(SURVEY_PASSES - hits) * bytes;
            }
        }
        // One more average line with two hits keeps the odds above 0, as in Chapman's estimator.
        let mean_bytes = self.0.iter().map(|line| line.bytes).sum::<f64>() / self.0.len() as f64;
        odds_denominator / (odds_numerator + 2.0 * mean_bytes) / f64::from(SURVEY_PASSES - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use statrs::distribution::{Binomial, Discrete};

    fn in_use(hits: u8, waited_ns: f64) -> InUse {
        InUse { hits, bytes: 1.0, waited_ns }
    }

    #[test]
    fn the_lines_with_no_hit_follow_from_those_with_a_few() {
        for hit_chance in [0.03, 0.12, 0.4] {
            let law = Binomial::new(hit_chance, SURVEY_PASSES.into()).unwrap();
            let lines = |hits: u8| (1e5 * law.pmf(hits.into())) as usize;
            // Lines that are always in cache must not move the answer.
            let touched =
                (1..=SURVEY_PASSES).flat_map(|hits| vec![hits; lines(hits)]).chain([SURVEY_PASSES; 9999]);
            let recapture = Recapture::of(touched.map(|hits| in_use(hits, 1e6)).collect()).unwrap();
            let strays = lines(1) as f64 * f64::from(SURVEY_PASSES - 1) / f64::from(SURVEY_PASSES);
            let missed = strays * recapture.missed_per_stray(|| 1.0);
            assert!((missed / lines(0) as f64 - 1.0).abs() < 0.01, "{hit_chance}: {missed}");
        }
    }

    #[test]
    fn a_survey_that_seldom_finds_a_slow_line_twice_is_not_trusted() {
        let found_once = vec![in_use(1, 20e6); 50];
        let beside = |more: InUse, count| Recapture::of([found_once.clone(), vec![more; count]].concat());
        assert!(beside(in_use(2, 20e6), 1).is_none() && beside(in_use(2, 20e6), 25).is_some());
        assert!(beside(in_use(3, 0.1e6), 50).is_none());
        assert!(beside(in_use(0, 20e6), 50).is_none());
    }
}
