//! Models a host's loaded latency: how the latency of a cache miss rises with the memory bandwidth in use.

use crate::model::LoadedLatency;
use serde::Deserialize;

/// The share of the channels' peak bandwidth that a host is taken to sustain, where no curve was measured.
/// DRAM refresh and read/write turnarounds take the rest. This value and the next are judgements.
const SUSTAINED_SHARE: f64 = 0.75;
/// A miss's queueing delay, as a share of its idle latency, when half of the sustained bandwidth is in use.
/// The delay grows as u / (1 - u) at utilisation u, so latency doubles at four fifths.
const WAIT_AT_HALF: f64 = 0.25;

/// One point of a measured curve, as a profile writes it.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CurvePoint {
    gb_per_s: f64,
    ns: f64,
}

impl From<&LoadedLatency> for CurvePoint {
    fn from(point: &LoadedLatency) -> CurvePoint {
        CurvePoint { gb_per_s: point.bytes_per_second / 1e9, ns: point.latency_ns }
    }
}

#[derive(Clone, Debug)]
pub struct MemorySystem {
    /// The most bandwidth that the host sustains.
    pub sustained_gb_per_s: f64,
    /// The measured points in order of bandwidth, with latencies that never fall. It is empty if none was measured.
    curve: Vec<CurvePoint>,
}

impl MemorySystem {
    pub(super) fn with_peak(gb_per_s: f64) -> MemorySystem {
        MemorySystem { sustained_gb_per_s: SUSTAINED_SHARE * gb_per_s, curve: Vec::new() }
    }

    /// Returns `None` unless the points are possible, and at two bandwidths or more.
    pub(super) fn measured(points: &[CurvePoint]) -> Option<MemorySystem> {
        let is_possible =
            |point: &CurvePoint| (0.0..1e5).contains(&point.gb_per_s) && (10.0..1e5).contains(&point.ns);
        let mut curve = Some(points.to_vec()).filter(|points| points.iter().all(is_possible))?;
        curve.sort_by(|a, b| a.gb_per_s.total_cmp(&b.gb_per_s));
        curve.dedup_by_key(|point| point.gb_per_s);
        (1..curve.len()).for_each(|index| curve[index].ns = curve[index].ns.max(curve[index - 1].ns));
        Some(MemorySystem { sustained_gb_per_s: curve.get(1..)?.last()?.gb_per_s, curve })
    }

    /// A miss's latency while this bandwidth is in use, over its latency on an idle host. It is infinite at a
    /// bandwidth that the host can't sustain.
    pub fn slowdown(&self, gb_per_s: f64) -> f64 {
        let used = gb_per_s / self.sustained_gb_per_s;
        if used >= 1.0 {
            return f64::INFINITY;
        }
        let Some(pair) = self.curve.windows(2).find(|pair| gb_per_s < pair[1].gb_per_s) else {
            return 1.0 + WAIT_AT_HALF * used / (1.0 - used);
        };
        let along = (gb_per_s - pair[0].gb_per_s).max(0.0) / (pair[1].gb_per_s - pair[0].gb_per_s);
        (pair[0].ns + along * (pair[1].ns - pair[0].ns)) / self.curve[0].ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MemoryBench;
    use crate::profiles::Profiles;

    #[test]
    fn only_the_curve_of_a_whole_host_replaces_a_generations_own() {
        let point =
            |gb_per_s: f64, latency_ns| LoadedLatency { bytes_per_second: 1e9 * gb_per_s, latency_ns };
        let (loaded, mut profiles) =
            (vec![point(1.0, 120.0), point(400.0, 600.0)], Profiles::load(None).unwrap());
        let on = |threads| MemoryBench { threads, loaded: loaded.clone(), ..MemoryBench::default() };
        let refusal = profiles.set_loaded_latency("gen13", &on(2)).unwrap_err().to_string();
        assert!(refusal.contains("on 2 CPUs, and gen13 has 192 cores"), "{refusal}");
        profiles.set_loaded_latency("gen13", &on(384)).unwrap();
        assert_eq!(profiles.generation("gen13").unwrap().memory().unwrap().sustained_gb_per_s, 400.0);
    }

    #[test]
    fn a_measured_curve_is_followed_in_any_order_and_ends_where_it_was_measured_to() {
        let points = [(300.0, 400.0), (2.0, 100.0), (100.0, 98.0), (200.0, 200.0)];
        let memory =
            MemorySystem::measured(&points.map(|(gb_per_s, ns)| CurvePoint { gb_per_s, ns })).unwrap();
        assert_eq!(
            [0.0, 50.0, 150.0, 250.0, 301.0].map(|rate| memory.slowdown(rate)),
            [1.0, 1.0, 1.5, 3.0, f64::INFINITY]
        );
        assert!((MemorySystem::with_peak(400.0).slowdown(240.0) - 2.0).abs() < 1e-9);
    }
}
