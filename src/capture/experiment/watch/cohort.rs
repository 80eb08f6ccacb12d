//! Draws a cohort (a random sample) of a process's resident cache lines, and sorts it into strata by the
//! results of the survey, which times reads of each line to see whether it is in cache.
//!
//! This is two-phase sampling. Timing a read is cheap, so the cohort is large. A watchpoint on a line is
//! expensive, so only a few of the cohort are watched, and most of those are from the strata that look hot.

use crate::model::{LINE_BYTES, SURVEY_PASSES, Stratum};
use std::collections::HashMap;
use std::ops::Range;

/// Memory is divided into about this many blocks, so that each gets a few reads from every cohort.
const TARGET_BLOCK_COUNT: u64 = 256;
/// The floor on a block's size, which keeps a small process's blocks from being only a page or two.
const SMALLEST_BLOCK_BYTES: u64 = 64 << 10;
/// The factor by which a block's counts decay after each cohort. The hot part of a heap can move, so the
/// counts reflect about the last ten cohorts.
const HEAT_DECAY: f64 = 0.9;
/// A block is warm if the survey found more than this share of its lines in cache, and more than one line.
/// The share is low because a busy host keeps only part of the hot data in cache.
const WARM_SHARE: f64 = 0.1;

/// A line of the cohort.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub address: u64,
    /// The line's sampling weight: the bytes of resident memory that it stands for.
    bytes: f64,
    is_in_warm_block: bool,
    /// How many of the survey's reads found the line in cache.
    pub hits: u8,
}

/// Decaying counts of one block's lines that were surveyed, and of those that were found in cache.
#[derive(Clone, Copy, Default)]
struct Heat {
    lines: f64,
    cached: f64,
}

/// Where a process's lines have lately been found in cache, by block of addresses.
#[derive(Default)]
pub struct HeatMap {
    block_bytes: u64,
    blocks: HashMap<u64, Heat>,
}

/// Ranges of addresses, from which lines are drawn evenly.
#[derive(Default)]
struct Pool {
    ranges: Vec<Range<u64>>,
    bytes: u64,
}

impl Pool {
    fn add(&mut self, range: Range<u64>) {
        self.bytes += range.end - range.start;
        self.ranges.push(range);
    }

    /// Draws one line from each of `count` equal parts, which has less variance than independent draws.
    fn draw(&self, count: usize, is_in_warm_block: bool, random: &mut fastrand::Rng) -> Vec<Candidate> {
        let bytes = self.bytes as f64 / count as f64;
        let mut ranges = self.ranges.iter();
        let (mut range, mut passed_bytes) = (0..0, 0);
        let line = |part: usize| {
            let offset = (((part as f64 + random.f64()) * bytes) as u64).min(self.bytes - 1);
            while offset >= passed_bytes + (range.end - range.start) {
                passed_bytes += range.end - range.start;
                range = ranges.next()?.clone();
            }
            let address = (range.start + offset - passed_bytes) / LINE_BYTES * LINE_BYTES;
            Some(Candidate { address, bytes, is_in_warm_block, hits: 0 })
        };
        (0..count).filter_map(line).collect()
    }
}

impl HeatMap {
    fn is_warm(&self, block: u64) -> bool {
        self.blocks.get(&block).is_some_and(|heat| heat.cached > (WARM_SHARE * heat.lines).max(1.0))
    }

    /// Draws a cohort of `count` lines from the resident ranges `runs`, or none if those are empty. At least
    /// half are from warm blocks, where there are any.
    pub fn draw(&mut self, runs: &[Range<u64>], count: usize, random: &mut fastrand::Rng) -> Vec<Candidate> {
        let resident_bytes: u64 = runs.iter().map(|run| run.end - run.start).sum();
        let wanted_bytes =
            (resident_bytes / TARGET_BLOCK_COUNT).next_power_of_two().max(SMALLEST_BLOCK_BYTES);
        if wanted_bytes > 2 * self.block_bytes {
            *self = HeatMap { block_bytes: wanted_bytes, ..HeatMap::default() };
        }
        let (mut warm, mut cold) = (Pool::default(), Pool::default());
        for run in runs {
            for block in run.start / self.block_bytes..run.end.div_ceil(self.block_bytes) {
                let part =
                    run.start.max(block * self.block_bytes)..run.end.min((block + 1) * self.block_bytes);
                if self.is_warm(block) { &mut warm } else { &mut cold }.add(part);
            }
        }
        let from_warm = match (warm.bytes, cold.bytes) {
            (0, 0) => return Vec::new(),
            (0, _) => 0,
            (_, 0) => count,
            _ => ((count as u64 * warm.bytes / resident_bytes) as usize).clamp(count / 2, count - 1),
        };
        let mut cohort = warm.draw(from_warm, true, random);
        cohort.extend(cold.draw(count - from_warm, false, random));
        // In order of address, the reads would train the prefetchers.
        random.shuffle(&mut cohort);
        cohort
    }

    /// Sorts a surveyed cohort into strata, and updates the blocks' counts. For each line, `cached` has a bit
    /// for each of the survey's passes that found it in cache, the first pass lowest.
    pub fn stratify(&mut self, cohort: &[Candidate], cached: &[u16]) -> Strata {
        for heat in self.blocks.values_mut() {
            *heat = Heat { lines: HEAT_DECAY * heat.lines, cached: HEAT_DECAY * heat.cached };
        }
        let mut strata = Strata::default();
        for (&line, &hit_mask) in cohort.iter().zip(cached) {
            let line = Candidate { hits: hit_mask.count_ones() as u8, ..line };
            let stratum = match line.hits {
                _ if hit_mask & 1 == 1 => Stratum::Cached,
                hits if hits + 2 >= SURVEY_PASSES => Stratum::Kept,
                2.. => Stratum::OftenCached,
                1 if line.is_in_warm_block => Stratum::OnceCached,
                1 => Stratum::Stray,
                0 if line.is_in_warm_block => Stratum::NearCached,
                0 => Stratum::Cold,
            };
            let was_cached = hit_mask != 0 && stratum != Stratum::Kept;
            let heat = self.blocks.entry(line.address / self.block_bytes).or_default();
            *heat = Heat { lines: heat.lines + 1.0, cached: heat.cached + f64::from(was_cached) };
            strata.0[stratum as usize].push(line);
        }
        strata
    }
}

/// A surveyed cohort, by stratum.
#[derive(Default)]
pub struct Strata([Vec<Candidate>; Stratum::COUNT]);

impl Strata {
    /// The resident memory that each stratum stands for.
    pub fn bytes(&self) -> [u64; Stratum::COUNT] {
        self.0.each_ref().map(|lines| lines.iter().map(|line| line.bytes).sum::<f64>().round() as u64)
    }

    /// Picks one of a stratum's lines in proportion to its weight, so that all of the memory in the stratum
    /// is equally likely to be watched.
    pub fn pick(&self, stratum: Stratum, random: &mut fastrand::Rng) -> Option<Candidate> {
        let lines = &self.0[stratum as usize];
        let index = pick_by_weight(lines.iter().map(|line| line.bytes), random)?;
        Some(lines[index])
    }
}

/// Picks an index at random, in proportion to its weight. Returns `None` if no weight is above 0.
pub fn pick_by_weight(
    weights: impl Iterator<Item = f64> + Clone,
    random: &mut fastrand::Rng,
) -> Option<usize> {
    let mut remaining = random.f64() * weights.clone().sum::<f64>();
    weights.into_iter().position(|weight| {
        remaining -= weight;
        remaining < 0.0
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const MIB: u64 = 1 << 20;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 8, ..crate::testing::seeded() })]

        /// The survey sees only half of the hot lines, which must cost precision and not accuracy.
        #[test]
        fn a_small_hot_range_is_found_and_keeps_its_weight(cold_mib in 64u64..2048, seed: u64) {
            let (hot, cold) = (1 << 32..(1 << 32) + 4 * MIB, 1 << 40..(1 << 40) + cold_mib * MIB);
            let (runs, mut heat) = ([hot.clone(), cold], HeatMap::default());
            let (mut random, mut hot_bytes, mut hot_lines) = (fastrand::Rng::with_seed(seed), 0.0, 0);
            for _ in 0..20 {
                let cohort = heat.draw(&runs, 1024, &mut random);
                prop_assert!(cohort.iter().all(|line| runs.iter().any(|run| run.contains(&line.address))));
                let hit_mask_of = |line: &Candidate| u16::from(hot.contains(&line.address) && random.bool());
                let strata = heat.stratify(&cohort, &cohort.iter().map(hit_mask_of).collect::<Vec<_>>());
                prop_assert!(strata.bytes().iter().sum::<u64>().abs_diff((4 + cold_mib) * MIB) < 8);
                let in_hot = || cohort.iter().filter(|line| hot.contains(&line.address));
                hot_bytes += in_hot().map(|line| line.bytes).sum::<f64>() / 20.0;
                hot_lines = in_hot().count();
            }
            prop_assert!((hot_bytes / (4 * MIB) as f64 - 1.0).abs() < 0.05, "{hot_bytes}");
            prop_assert!(hot_lines >= 128, "{hot_lines}");
        }
    }
}
