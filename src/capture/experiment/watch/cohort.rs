//! Draws a random cohort of a process's resident lines, and sorts it into strata by what the survey found.
//!
//! This is two-phase sampling. Timing a read is cheap, so the cohort is large. Watching a line is dear, so only a few
//! of the cohort are watched, and most of those are from the strata that look hot.

use crate::model::{LINE_BYTES, Stratum};
use std::collections::HashMap;
use std::ops::Range;

/// Memory is divided into about this many blocks, so that each gets a few reads from every cohort.
const BLOCKS: u64 = 1024;
const SMALLEST_BLOCK_BYTES: u64 = 64 << 10;
/// What is left of a block's counts after each cohort. The hot part of a heap can move.
const MEMORY: f64 = 0.9;

/// A line of the cohort.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub address: u64,
    /// The memory that it stands for.
    bytes: f64,
    is_in_warm_block: bool,
}

/// The recent first reads in one block.
#[derive(Clone, Copy, Default)]
struct Heat {
    reads: f64,
    cached: f64,
}

/// What has been learnt of where a process keeps its hot data.
#[derive(Default)]
pub struct HeatMap {
    block_bytes: u64,
    blocks: HashMap<u64, Heat>,
    /// The share of all resident memory that the last survey found in cache.
    cached_share: f64,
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

    /// One line from each of `count` equal parts, which has less variance than independent draws.
    fn draw(&self, count: usize, is_in_warm_block: bool, random: &mut fastrand::Rng) -> Vec<Candidate> {
        let (bytes, mut ranges) = (self.bytes as f64 / count as f64, self.ranges.iter());
        let (mut range, mut passed_bytes) = (0..0, 0);
        let line = |part: usize| {
            let offset = (((part as f64 + random.f64()) * bytes) as u64).min(self.bytes - 1);
            while offset >= passed_bytes + (range.end - range.start) {
                passed_bytes += range.end - range.start;
                range = ranges.next()?.clone();
            }
            let address = (range.start + offset - passed_bytes) / LINE_BYTES * LINE_BYTES;
            Some(Candidate { address, bytes, is_in_warm_block })
        };
        (0..count).filter_map(line).collect()
    }
}

impl HeatMap {
    /// One stray hit does not make a block warm, and nor does a share of hits that the whole heap has.
    fn is_warm(&self, block: u64) -> bool {
        let stands_out =
            |heat: &Heat| heat.cached > 1.0 && heat.cached > 2.0 * self.cached_share * heat.reads;
        self.blocks.get(&block).is_some_and(stands_out)
    }

    /// At least half of the cohort is from warm blocks, where there are any. Empty if no memory is resident.
    pub fn draw(&mut self, runs: &[Range<u64>], count: usize, random: &mut fastrand::Rng) -> Vec<Candidate> {
        let resident_bytes: u64 = runs.iter().map(|run| run.end - run.start).sum();
        let wanted_bytes = (resident_bytes / BLOCKS).next_power_of_two().max(SMALLEST_BLOCK_BYTES);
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

    /// `cached` has a bit for each of the survey's passes that found a line in cache, the first pass lowest.
    pub fn stratify(&mut self, cohort: &[Candidate], cached: &[u8], passes: u32) -> Strata {
        for heat in self.blocks.values_mut() {
            *heat = Heat { reads: MEMORY * heat.reads, cached: MEMORY * heat.cached };
        }
        let mut strata = Strata::default();
        for (&line, &found) in cohort.iter().zip(cached) {
            // Only the first read says what the target did, since each read itself puts the line in cache.
            let was_cached = found & 1 == 1;
            let heat = self.blocks.entry(line.address / self.block_bytes).or_default();
            *heat = Heat { reads: heat.reads + 1.0, cached: heat.cached + f64::from(was_cached) };
            let stratum = match found.count_ones() {
                _ if was_cached => Stratum::Cached,
                hits if 2 * hits >= passes - 1 => Stratum::OftenCached,
                1.. => Stratum::SeldomCached,
                0 if line.is_in_warm_block => Stratum::NearCached,
                0 => Stratum::Cold,
            };
            strata.0[stratum as usize].push(line);
        }
        let bytes = strata.bytes();
        self.cached_share = bytes[Stratum::Cached as usize] as f64 / bytes.iter().sum::<u64>().max(1) as f64;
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

    /// A line's chance is in proportion to the memory that it stands for, so all of the stratum's are equally likely.
    pub fn pick(&self, stratum: Stratum, random: &mut fastrand::Rng) -> Option<u64> {
        let lines = &self.0[stratum as usize];
        let index = pick_by_weight(lines.iter().map(|line| line.bytes), random)?;
        Some(lines[index].address)
    }
}

/// None if no weight is above 0.
pub fn pick_by_weight(
    weights: impl Iterator<Item = f64> + Clone,
    random: &mut fastrand::Rng,
) -> Option<usize> {
    let mut left = random.f64() * weights.clone().sum::<f64>();
    weights.into_iter().position(|weight| {
        left -= weight;
        left < 0.0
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
                let cohort = heat.draw(&runs, 2048, &mut random);
                prop_assert!(cohort.iter().all(|line| runs.iter().any(|run| run.contains(&line.address))));
                let found = |line: &Candidate| u8::from(hot.contains(&line.address) && random.bool());
                let strata = heat.stratify(&cohort, &cohort.iter().map(found).collect::<Vec<_>>(), 5);
                prop_assert!(strata.bytes().iter().sum::<u64>().abs_diff((4 + cold_mib) * MIB) < 8);
                let in_hot = || cohort.iter().filter(|line| hot.contains(&line.address));
                hot_bytes += in_hot().map(|line| line.bytes).sum::<f64>() / 20.0;
                hot_lines = in_hot().count();
            }
            prop_assert!((hot_bytes / (4 * MIB) as f64 - 1.0).abs() < 0.05, "{hot_bytes}");
            prop_assert!(hot_lines >= 1024, "{hot_lines}");
        }
    }
}
