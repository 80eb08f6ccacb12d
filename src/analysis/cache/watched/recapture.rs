//! Estimates the lines in use that the survey never found in cache, by capture and recapture.
//!
//! A small hot set that is scattered through a large heap may be in cache only a tenth of the time, so some of its lines
//! miss at every read. They are too rare among the cold lines for a watch to find. But the number of hits that a line in
//! use gets is binomial, and the lines with one, two or three say how many had none.

use crate::model::SURVEY_PASSES;

/// Lines with more hits than this are hotter than the ones that get missed, and say nothing about them.
const MOST_HITS: u8 = 4;

/// For each watched line that was touched: the survey's hits on it, and the bytes that it stands for.
pub struct Recapture(Vec<(u8, f64)>);

impl Recapture {
    /// None unless some line in use was found twice, which shows that the survey works on this host.
    pub fn of(touched: impl Iterator<Item = (u8, f64)>) -> Option<Recapture> {
        Some(Recapture(touched.collect())).filter(|found| found.0.iter().any(|&(hits, _)| hits > 1))
    }

    /// The lines in use that had no hit, for each that had one and not at the first read.
    pub fn missed_for_a_stray(&self, mut weight_of_a_line: impl FnMut() -> f64) -> f64 {
        // With odds r of a hit, (k + 1) times the lines with k + 1 hits is r (n - k) times those with k.
        let (mut above, mut below) = (0.0, 0.0);
        for &(hits, bytes) in &self.0 {
            let bytes = bytes * weight_of_a_line();
            if (2..=MOST_HITS).contains(&hits) {
                above += f64::from(hits) * bytes;
            }
            if (1..MOST_HITS).contains(&hits) {
                below += f64::from(SURVEY_PASSES - hits) * bytes;
            }
        }
        // One more average line with two hits keeps the odds above 0, as in Chapman's estimator.
        let mean_bytes = self.0.iter().map(|&(_, bytes)| bytes).sum::<f64>() / self.0.len() as f64;
        below / (above + 2.0 * mean_bytes) / f64::from(SURVEY_PASSES - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use statrs::distribution::{Binomial, Discrete};

    #[test]
    fn the_lines_with_no_hit_follow_from_those_with_a_few() {
        for hit_chance in [0.03, 0.12, 0.4] {
            let law = Binomial::new(hit_chance, SURVEY_PASSES.into()).unwrap();
            let lines = |hits: u8| (1e5 * law.pmf(hits.into())) as usize;
            // Lines that are always in cache must not move the answer.
            let touched =
                (1..=SURVEY_PASSES).flat_map(|hits| vec![hits; lines(hits)]).chain([SURVEY_PASSES; 9999]);
            let recapture = Recapture::of(touched.map(|hits| (hits, 1.0))).unwrap();
            let strays = lines(1) as f64 * f64::from(SURVEY_PASSES - 1) / f64::from(SURVEY_PASSES);
            let missed = strays * recapture.missed_for_a_stray(|| 1.0);
            assert!((missed / lines(0) as f64 - 1.0).abs() < 0.01, "{hit_chance}: {missed}");
        }
        assert!(Recapture::of([(0, 1.0), (1, 1.0)].into_iter()).is_none());
    }
}
