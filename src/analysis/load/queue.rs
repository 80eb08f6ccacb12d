//! Works out how long a request waits for its worker, as an M/G/1 queue: requests arrive at random, and one
//! worker serves them in order, each for a time drawn from the recorded ones.
//!
//! By the Pollaczek-Khinchine formula, the wait is a sum of a geometric number of *residuals*, where a
//! residual is the time that is left of the request in service at a random moment. Panjer's recursion gives
//! the distribution of such a sum on a grid. It needs no random numbers, and no assumption about the shape of
//! the service times.

use crate::analysis::statistics::Weighted;

/// The number of points in each grid. The recursion's time is quadratic in it.
const GRID_POINTS: usize = 256;
/// The first grid has this many points for each mean service time, and so spans eight such times. The number
/// is a judgement: fewer would blur the short waits, and more would leave more waits to the coarser grids.
const POINTS_IN_A_SERVICE: f64 = 32.0;
/// Each further grid is this many times coarser, so that a rare long request does not blur the short waits.
const COARSENING: f64 = 8.0;
/// The most grids, which together reach 260,000 mean service times.
const MAX_GRIDS: usize = 6;
/// No further grid is made once fewer than this share of the waits lie beyond, which is far less than a p99
/// notices.
const NEGLIGIBLE_TAIL: f64 = 1e-4;

/// The distribution of the wait at one utilisation.
pub struct Waits {
    /// Times in rising order, each with the share of requests that wait no longer.
    points: Vec<(f64, f64)>,
}

/// The share of the residuals at each point of a grid. One that lies between two points is divided between
/// them, so that the mean is right however coarse the grid is.
fn residuals(services: &[Weighted], mean_ns: f64, step_ns: f64) -> Vec<f64> {
    // This is the integral of the residuals' distribution function, whose second differences are the shares.
    let integral = |point: usize| {
        let ns = point as f64 * step_ns;
        let of_one =
            |&Weighted { value, weight }: &Weighted| weight * value.min(ns) * (ns - value.min(ns) / 2.0);
        services.iter().map(of_one).sum::<f64>() / mean_ns
    };
    let integrals: Vec<f64> = [0.0].into_iter().chain((0..=GRID_POINTS).map(integral)).collect();
    integrals.windows(3).map(|three| ((three[0] - 2.0 * three[1] + three[2]) / step_ns).max(0.0)).collect()
}

impl Waits {
    /// `services` are the service times in nanoseconds, with weights that add up to 1 and a mean above 0.
    pub fn of(services: &[Weighted], utilisation: f64) -> Waits {
        let mean_ns: f64 = services.iter().map(|service| service.value * service.weight).sum();
        let (mut points, mut step_ns) = (vec![(0.0, 1.0 - utilisation)], mean_ns / POINTS_IN_A_SERVICE);
        for _ in 0..MAX_GRIDS {
            let residuals = residuals(services, mean_ns, step_ns);
            let scale = 1.0 / (1.0 - utilisation * residuals[0]);
            let mut shares = vec![scale * (1.0 - utilisation)];
            for _ in 1..GRID_POINTS {
                let convolved: f64 = residuals[1..].iter().zip(shares.iter().rev()).map(|(a, b)| a * b).sum();
                shares.push(scale * utilisation * convolved);
            }
            let ((reached_ns, reached), mut within) = (points[points.len() - 1], 0.0);
            for (point, share) in shares.into_iter().enumerate() {
                within += share;
                let ns = (point as f64 + 0.5) * step_ns;
                points.extend((ns > reached_ns).then_some((ns, within.max(reached))));
            }
            if within > 1.0 - NEGLIGIBLE_TAIL {
                break;
            }
            step_ns *= COARSENING;
        }
        Waits { points }
    }

    /// The share of the requests that wait for this long at most.
    pub fn share_within(&self, ns: f64) -> f64 {
        match self.points.partition_point(|&(point_ns, _)| point_ns <= ns) {
            0 => 0.0,
            after if after == self.points.len() => 1.0,
            after => {
                let [(from_ns, from), (to_ns, to)] = [self.points[after - 1], self.points[after]];
                from + (to - from) * (ns - from_ns) / (to_ns - from_ns)
            }
        }
    }

    pub fn longest_ns(&self) -> f64 {
        self.points[self.points.len() - 1].0
    }
}
