//! Fits a smooth footprint (distinct bytes touched against CPU time) to the first touches of watched cache
//! lines.
//!
//! The miss rate is the footprint's slope, and a few hundred touches give a raw slope that is far too ragged
//! to read. So the footprint is fitted as a mixture. Each *component* is some bytes that are visited at
//! random or in a cycle, with one reuse time. Components are added one at a time, for as long as each raises
//! the penalised Poisson likelihood. A *step* is one interval of the logarithmic time grid `TIMES_NS`.

use super::footprint::{Footprint, TIMES_NS, step_start_ns};
use std::sync::LazyLock;

/// What a component must add to the log-likelihood. It is the Bayesian information criterion for two
/// parameters and about 30 touches, as a small component has: ln 30.
const COMPONENT_PENALTY: f64 = 3.4;
/// The further penalty for a cyclic component. A cycle's first touches stop abruptly, and any finite sample
/// seems to stop at its last touch, so cycles would otherwise be chosen too often.
const CYCLE_PENALTY: f64 = 2.0;
/// The most components in a fit. The limit bounds the search, which runs again for every resample.
const MAX_COMPONENTS: usize = 5;
/// The iterations of expectation-maximisation for each candidate fit, which trade precision for search time.
const EM_ITERATIONS: usize = 20;
/// A new component's reuse time is first tried at this stride, once for each doubling, and then refined a
/// step at a time.
const COARSE_STEPS: usize = 4;

/// How a component's lines are visited. The number is the index in `TIMES_NS` of a line's reuse time.
#[derive(Clone, Copy, PartialEq)]
enum AccessPattern {
    Random(usize),
    Cycle(usize),
}

/// The share of a component that is first touched in each step, indexed by reuse time and then by step.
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

impl AccessPattern {
    fn shares(self) -> &'static [f64] {
        match self {
            AccessPattern::Random(step) => &SHARES.random[step],
            AccessPattern::Cycle(step) => &SHARES.cycle[step],
        }
    }

    fn penalty(self) -> f64 {
        COMPONENT_PENALTY + if matches!(self, AccessPattern::Cycle(_)) { CYCLE_PENALTY } else { 0.0 }
    }

    /// The patterns to try next: a reuse time one step shorter or longer, and the other kind of pattern with
    /// the same mean wait for a first touch.
    fn neighbours(self) -> impl Iterator<Item = AccessPattern> {
        // A doubling of time is this many steps. The mean wait is half a cycle, or a whole random reuse time.
        const DOUBLING_STEPS: isize = 4;
        let (AccessPattern::Random(step) | AccessPattern::Cycle(step)) = self;
        let moved = |by| step.checked_add_signed(by).filter(|&step| step < TIMES_NS.len());
        let near = match self {
            AccessPattern::Random(_) => [
                moved(-1).map(AccessPattern::Random),
                moved(1).map(AccessPattern::Random),
                moved(DOUBLING_STEPS).map(AccessPattern::Cycle),
            ],
            AccessPattern::Cycle(_) => [
                moved(-1).map(AccessPattern::Cycle),
                moved(1).map(AccessPattern::Cycle),
                moved(-DOUBLING_STEPS).map(AccessPattern::Random),
            ],
        };
        near.into_iter().flatten()
    }
}

/// The observations in one time step.
#[derive(Clone, Copy)]
pub struct Observed {
    /// The estimated bytes that were first touched in the step.
    pub bytes: f64,
    /// The number of observed touches that each such byte is expected to give, which is the Poisson exposure.
    pub touches_per_byte: f64,
}

/// A fitted mixture.
#[derive(Clone)]
pub struct Fit {
    components: Vec<AccessPattern>,
    /// The size of each component.
    bytes: Vec<f64>,
    /// The log-likelihood, less the components' penalties.
    score: f64,
}

impl Fit {
    /// Fits the sizes of these components by expectation-maximisation.
    fn sized(components: Vec<AccessPattern>, observed: &[Observed]) -> Fit {
        let shares: Vec<&[f64]> = components.iter().map(|component| component.shares()).collect();
        let exposure_of = |shares: &[f64]| {
            observed.iter().zip(shares).map(|(seen, share)| seen.touches_per_byte * share).sum()
        };
        let exposures: Vec<f64> = shares.iter().map(|shares| f64::max(exposure_of(shares), 1e-30)).collect();
        let touches = observed.iter().map(|seen| seen.bytes * seen.touches_per_byte).enumerate();
        let touched: Vec<(usize, f64)> = touches.filter(|&(_, touches)| touches > 0.0).collect();
        // The small constant keeps the log-likelihood finite for a touch that no component explains.
        let expected = |bytes: &[f64], step: usize| {
            bytes.iter().zip(&shares).map(|(bytes, shares)| bytes * shares[step]).sum::<f64>() + 1e-6
        };
        let mut bytes: Vec<f64> = exposures.iter().map(|exposure| 1.0 / exposure).collect();
        for _ in 0..if components.len() > 1 { EM_ITERATIONS } else { 1 } {
            let mut claimed = [0.0; MAX_COMPONENTS];
            for &(step, touches) in &touched {
                let observed_over_expected = touches / expected(&bytes, step);
                claimed
                    .iter_mut()
                    .zip(&shares)
                    .for_each(|(claim, shares)| *claim += observed_over_expected * shares[step]);
            }
            (0..components.len())
                .for_each(|component| bytes[component] *= claimed[component] / exposures[component]);
        }
        let likelihood =
            touched.iter().map(|&(step, touches)| touches * expected(&bytes, step).ln()).sum::<f64>()
                - bytes.iter().zip(&exposures).map(|(bytes, exposure)| bytes * exposure).sum::<f64>();
        Fit {
            score: likelihood - components.iter().map(|component| component.penalty()).sum::<f64>(),
            components,
            bytes,
        }
    }

    fn best_of(choices: impl Iterator<Item = Vec<AccessPattern>>, observed: &[Observed]) -> Option<Fit> {
        choices.map(|components| Fit::sized(components, observed)).max_by(|a, b| a.score.total_cmp(&b.score))
    }

    /// Moves or drops one component at a time, until no such change raises the score.
    fn refined(mut self, observed: &[Observed]) -> Fit {
        loop {
            let changes = |index: usize| {
                let (before, after) = (&self.components[..index], &self.components[index + 1..]);
                let moved = self.components[index]
                    .neighbours()
                    .map(move |component| [before, &[component], after].concat());
                moved.chain([[before, after].concat()])
            };
            match Fit::best_of((0..self.components.len()).flat_map(changes), observed) {
                Some(better) if better.score > self.score => self = better,
                _ => return self,
            }
        }
    }

    /// The best fit to `observed` with these components, each moved or dropped as need be. None is added.
    pub fn adjusted(&self, observed: &[Observed]) -> Fit {
        self.resized(observed).refined(observed)
    }

    /// The best fit to `observed` that a greedy search reaches from this fit's components.
    pub fn refitted(&self, observed: &[Observed]) -> Fit {
        let mut fit = self.adjusted(observed);
        while fit.components.len() < MAX_COMPONENTS {
            let steps = (0..(observed.len() + 2 * COARSE_STEPS).min(TIMES_NS.len())).step_by(COARSE_STEPS);
            let added = steps.flat_map(|step| [AccessPattern::Random(step), AccessPattern::Cycle(step)]);
            let best =
                Fit::best_of(added.map(|component| [&fit.components[..], &[component]].concat()), observed);
            // A new component may outweigh its penalty only after the other components have been refined.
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

    /// The same components, with their sizes fitted to other observations.
    pub fn resized(&self, observed: &[Observed]) -> Fit {
        Fit::sized(self.components.clone(), observed)
    }

    /// The bytes that each step adds.
    pub fn growth(&self) -> impl Iterator<Item = f64> {
        let in_step = |step: usize| -> f64 {
            self.components
                .iter()
                .zip(&self.bytes)
                .map(|(component, bytes)| bytes * component.shares()[step])
                .sum()
        };
        (0..TIMES_NS.len()).map(in_step)
    }

    pub fn footprint(&self, steps: usize) -> Footprint {
        Footprint::from_growth(self.growth().take(steps))
    }
}
