//! Converts the extra time after an eviction into bytes, by what the canaries took for their known sizes.

use super::statistics::median;
use crate::model::Canary;
use std::collections::BTreeMap;

pub const LINE_BYTES: f64 = 64.0;

/// The extra nanoseconds for each line, for the canary whose extra time in all is nearest to `excess_ns`.
pub fn per_line(canaries: impl Iterator<Item = Canary>, excess_ns: f64) -> Option<f64> {
    let mut by_size: BTreeMap<u64, Vec<f64>> = BTreeMap::new();
    canaries.for_each(|canary| by_size.entry(canary.bytes).or_default().push(canary.refill.into()));
    let points = by_size.into_iter().filter_map(|(bytes, refills)| {
        let each = median(refills).filter(|&each| each > 0.0)?;
        Some((each * bytes as f64 / LINE_BYTES, each))
    });
    let points: Vec<(f64, f64)> = points.collect();
    let above = points.iter().position(|point| point.0 > excess_ns);
    Some(match above {
        None => points.last()?.1,
        Some(0) => points[0].1,
        Some(index) => {
            let ((x0, y0), (x1, y1)) = (points[index - 1], points[index]);
            y0 + (y1 - y0) * (excess_ns - x0) / (x1 - x0)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_measured_against_canaries_of_its_own_size() {
        let canaries = [(640, 100.0), (1280, 150.0)].map(|(bytes, refill)| Canary {
            bytes,
            refill,
            ..Canary::default()
        });
        let found =
            [0.0, 1000.0, 2000.0, 9000.0].map(|excess| per_line(canaries.into_iter(), excess).unwrap());
        assert_eq!(found, [100.0, 100.0, 125.0, 150.0]);
    }
}
