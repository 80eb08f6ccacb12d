//! Fits a smooth footprint to the touches that were seen.
//!
//! Misses are a footprint's slope, and a few hundred touches give a raw slope that is far too ragged to read. So the
//! footprint is taken to be a sum of parts, each some bytes that are visited at random or in a cycle. Any steady program
//! can be written that way. Parts are added one at a time, for as long as each raises the Poisson likelihood clearly.

use super::footprint::{Footprint, TIMES_NS, step_start_ns};
use std::sync::LazyLock;

/// What a part must add to the log-likelihood. It is the Bayesian information criterion for about 30 touches, as a
/// small part has, and two parameters.
const PART_PENALTY: f64 = 3.4;
/// A cycle claims that touches end at a moment, and the last touch that was seen always suggests one.
const CYCLE_PENALTY: f64 = 2.0;
const MOST_PARTS: usize = 5;
const EM_ROUNDS: usize = 20;
/// A new part is first tried at every this many steps, and then moved a step at a time.
const COARSE_STEPS: usize = 4;

/// How a part's lines are visited. The number is the step of `TIMES_NS` that gives the time between visits to a line.
#[derive(Clone, Copy, PartialEq)]
enum Visits {
    Random(usize),
    Cycle(usize),
}

/// For each time between visits, the share of a part that is first touched in each step.
struct Shares {
    random: Vec<Vec<f64>>,
    cycle: Vec<Vec<f64>>,
}

static SHARES: LazyLock<Shares> = LazyLock::new(|| {
    let table = |touched: fn(f64) -> f64| {
        let in_step =
            |period: f64, step| touched(TIMES_NS[step] / period) - touched(step_start_ns(step) / period);
        TIMES_NS
            .iter()
            .map(|&period| (0..TIMES_NS.len()).map(|step| in_step(period, step)).collect())
            .collect()
    };
    Shares { random: table(|periods| -(-periods).exp_m1()), cycle: table(|periods| periods.min(1.0)) }
});

impl Visits {
    fn shares(self) -> &'static [f64] {
        match self {
            Visits::Random(step) => &SHARES.random[step],
            Visits::Cycle(step) => &SHARES.cycle[step],
        }
    }

    fn penalty(self) -> f64 {
        PART_PENALTY + if matches!(self, Visits::Cycle(_)) { CYCLE_PENALTY } else { 0.0 }
    }

    /// A little quicker and a little slower, and the other kind with the same mean wait for a first touch.
    fn neighbours(self) -> impl Iterator<Item = Visits> {
        const DOUBLING: isize = 4;
        let (Visits::Random(step) | Visits::Cycle(step)) = self;
        let moved = |by| step.checked_add_signed(by).filter(|&step| step < TIMES_NS.len());
        let near = match self {
            Visits::Random(_) => [
                moved(-1).map(Visits::Random),
                moved(1).map(Visits::Random),
                moved(DOUBLING).map(Visits::Cycle),
            ],
            Visits::Cycle(_) => [
                moved(-1).map(Visits::Cycle),
                moved(1).map(Visits::Cycle),
                moved(-DOUBLING).map(Visits::Random),
            ],
        };
        near.into_iter().flatten()
    }
}

/// What was seen in one step.
#[derive(Clone, Copy)]
pub struct Observed {
    /// First touched in it.
    pub bytes: f64,
    /// The touches that each of those bytes would be expected to give.
    pub touches_per_byte: f64,
}

#[derive(Clone)]
pub struct Fit {
    parts: Vec<Visits>,
    bytes: Vec<f64>,
    /// The log-likelihood, less the parts' penalties.
    score: f64,
}

impl Fit {
    /// Sizes these parts by expectation-maximisation.
    fn sized(parts: Vec<Visits>, observed: &[Observed]) -> Fit {
        let shares: Vec<&[f64]> = parts.iter().map(|part| part.shares()).collect();
        let touches_for_a_byte = |shares: &[f64]| {
            observed.iter().zip(shares).map(|(seen, share)| seen.touches_per_byte * share).sum()
        };
        let exposures: Vec<f64> =
            shares.iter().map(|shares| f64::max(touches_for_a_byte(shares), 1e-30)).collect();
        let touched = || {
            let touches = observed.iter().map(|seen| seen.bytes * seen.touches_per_byte).enumerate();
            touches.filter(|&(_, touches)| touches > 0.0)
        };
        // The floor keeps a touch that no part explains dear, and not impossible.
        let expected = |bytes: &[f64], step: usize| {
            bytes.iter().zip(&shares).map(|(bytes, shares)| bytes * shares[step]).sum::<f64>() + 1e-6
        };
        let mut bytes: Vec<f64> = exposures.iter().map(|exposure| 1.0 / exposure).collect();
        for _ in 0..if parts.len() > 1 { EM_ROUNDS } else { 1 } {
            let mut claimed = [0.0; MOST_PARTS];
            for (step, touches) in touched() {
                let touches_for_each = touches / expected(&bytes, step);
                claimed
                    .iter_mut()
                    .zip(&shares)
                    .for_each(|(claim, shares)| *claim += touches_for_each * shares[step]);
            }
            (0..parts.len()).for_each(|part| bytes[part] *= claimed[part] / exposures[part]);
        }
        let likelihood = touched().map(|(step, touches)| touches * expected(&bytes, step).ln()).sum::<f64>()
            - bytes.iter().zip(&exposures).map(|(bytes, exposure)| bytes * exposure).sum::<f64>();
        Fit { score: likelihood - parts.iter().map(|part| part.penalty()).sum::<f64>(), parts, bytes }
    }

    fn best_of(choices: impl Iterator<Item = Vec<Visits>>, observed: &[Observed]) -> Option<Fit> {
        choices.map(|parts| Fit::sized(parts, observed)).max_by(|a, b| a.score.total_cmp(&b.score))
    }

    /// Moves or drops one part at a time, until none of those changes helps.
    fn refined(mut self, observed: &[Observed]) -> Fit {
        loop {
            let changes = |index: usize| {
                let (before, after) = (&self.parts[..index], &self.parts[index + 1..]);
                let moved = self.parts[index].neighbours().map(move |part| [before, &[part], after].concat());
                moved.chain([[before, after].concat()])
            };
            match Fit::best_of((0..self.parts.len()).flat_map(changes), observed) {
                Some(better) if better.score > self.score => self = better,
                _ => return self,
            }
        }
    }

    /// The best fit that can be reached from this one's parts.
    pub fn refitted(&self, observed: &[Observed]) -> Fit {
        let mut fit = self.resized(observed).refined(observed);
        while fit.parts.len() < MOST_PARTS {
            let steps = (0..(observed.len() + 2 * COARSE_STEPS).min(TIMES_NS.len())).step_by(COARSE_STEPS);
            let added = steps.flat_map(|step| [Visits::Random(step), Visits::Cycle(step)]);
            let best = Fit::best_of(added.map(|part| [&fit.parts[..], &[part]].concat()), observed);
            // A new part may pay for itself only once the others have moved to make room.
            match best.map(|best| best.refined(observed)) {
                Some(better) if better.score > fit.score => fit = better,
                _ => break,
            }
        }
        fit
    }

    pub fn of(observed: &[Observed]) -> Fit {
        Fit::sized(Vec::new(), observed).refitted(observed)
    }

    /// The same parts, in the sizes that fit other observations.
    pub fn resized(&self, observed: &[Observed]) -> Fit {
        Fit::sized(self.parts.clone(), observed)
    }

    pub fn footprint(&self, steps: usize) -> Footprint {
        let in_step = |step: usize| -> f64 {
            self.parts.iter().zip(&self.bytes).map(|(part, bytes)| bytes * part.shares()[step]).sum()
        };
        Footprint::from_growth((0..steps).map(in_step))
    }
}
