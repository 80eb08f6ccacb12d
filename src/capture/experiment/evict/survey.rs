//! Picks the lines that `bpf/survey.h` times, and turns their times into bytes in cache.

use crate::capture::programs::{Programs, types};
use crate::capture::records::Plain;
use crate::host::chase::LINE;
use crate::target::referenced::Region;
use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags};

/// Prefetchers stop at this boundary, whatever the size of a page.
const PAGE: u64 = 4096;
/// A read that waits for less than this share of a miss came from a cache.
const HIT: f32 = 0.5;

struct Pick {
    address: u64,
    /// The memory that it speaks for.
    bytes: f64,
}

pub struct Survey(Vec<Vec<Pick>>);

/// Spends the reads where the marked pages are. No page is read twice, since a read brings in its neighbours.
fn pick(regions: &[Region], batches: usize, reads: usize, random: &mut fastrand::Rng) -> Vec<Vec<Pick>> {
    let marked: u64 = regions.iter().map(|region| region.referenced_bytes).sum();
    let mut picks: Vec<Vec<Pick>> = (0..batches).map(|_| Vec::new()).collect();
    let (mut due, mut turn) = (random.f64(), random.usize(..batches));
    for Region { addresses, referenced_bytes } in regions {
        let pages = (addresses.end - addresses.start) / PAGE;
        // One fewer than a batch holds, since `due` can round up.
        let share = ((reads - 1) * batches) as f64 * *referenced_bytes as f64 / marked as f64;
        let expected = share.min(pages as f64);
        due += expected;
        let count = (due as u64).min(pages);
        due -= count as f64;
        for index in 0..count {
            let page = random.u64(index * pages / count..(index + 1) * pages / count);
            let address = addresses.start + page * PAGE + random.u64(..PAGE) / LINE as u64 * LINE as u64;
            picks[turn].push(Pick { address, bytes: (pages * PAGE) as f64 * batches as f64 / expected });
            turn = (turn + 1) % batches;
        }
    }
    // In order of address, they would train the prefetchers.
    picks.iter_mut().for_each(|batch| random.shuffle(batch));
    picks
}

impl Survey {
    pub fn prepare(programs: &Programs, regions: &[Region], cpus: &[u32]) -> Result<Survey> {
        let mut table = types::survey::from_bytes(&[]);
        let picks =
            pick(regions, table.batches.len(), table.batches[0].addresses.len(), &mut fastrand::Rng::new());
        for (batch, picks) in table.batches.iter_mut().zip(&picks) {
            batch.addresses.iter_mut().zip(picks).for_each(|(address, pick)| *address = pick.address);
        }
        for &cpu in cpus {
            table.cpus[cpu as usize / 8 % table.cpus.len()] |= 1 << (cpu % 8);
        }
        programs.skeleton.maps.cl_survey.update(&0u32.to_ne_bytes(), table.as_bytes(), MapFlags::ANY)?;
        Ok(Survey(picks))
    }

    /// The time of each batch that ran, and the bytes that were in cache then.
    pub fn read(self, programs: &Programs, miss_ns: f32) -> Result<Vec<(u64, u64)>> {
        let bytes = programs.skeleton.maps.cl_survey.lookup(&0u32.to_ne_bytes(), MapFlags::ANY)?;
        let table = types::survey::from_bytes(&bytes.unwrap_or_default());
        let ran = table.batches.iter().zip(self.0).take_while(|(batch, _)| batch.time_ns > 0);
        let cached = |(batch, picks): (&types::survey_batch, Vec<Pick>)| {
            // A wait far below zero means that the second read was interrupted, which says nothing of the first.
            let hit = |&(_, &wait_ns): &(&Pick, &i32)| (wait_ns as f32).abs() < HIT * miss_ns;
            (
                batch.time_ns,
                picks.iter().zip(&batch.wait_ns).filter(hit).map(|(pick, _)| pick.bytes).sum::<f64>() as u64,
            )
        };
        Ok(ran.map(cached).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::HashSet;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, ..crate::testing::seeded() })]

        #[test]
        fn each_batch_speaks_for_all_the_memory(sizes in prop::collection::vec((1u64..40, 0u32..9), 1..30), seed: u64) {
            let region = |(index, &(pages, shift)): (u64, &(u64, u32))| Region {
                addresses: index << 32..(index << 32) + (pages << shift) * PAGE,
                referenced_bytes: (pages << shift).div_ceil(2) * PAGE,
            };
            let regions: Vec<_> = (1..).zip(&sizes).map(region).collect();
            let (mut random, mut spoken_for) = (fastrand::Rng::with_seed(seed), 0.0);
            for _ in 0..200 {
                let picks = pick(&regions, 4, 32, &mut random);
                let mut pages = HashSet::new();
                prop_assert!(picks.iter().flatten().all(|pick| pages.insert(pick.address / PAGE)));
                prop_assert!(picks.iter().all(|batch| batch.len() <= 32));
                spoken_for += picks[0].iter().map(|pick| pick.bytes).sum::<f64>() / 200.0;
            }
            let all: u64 = regions.iter().map(|region| region.addresses.end - region.addresses.start).sum();
            prop_assert!((spoken_for / all as f64 - 1.0).abs() < 0.1);
        }
    }
}
