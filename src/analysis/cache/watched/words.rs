//! Corrects for the cache lines that were touched only in words that had no watchpoint.
//!
//! Watchpoints cover a random four of a line's eight words, and one *fires* when its word is touched. For a
//! line with k words in use, the number j that fire is hypergeometric. The distribution of j over many lines
//! gives that of k, and so the share of touched lines on which none fired. If one fires on every line, as in
//! a linked list, as many lines again were missed. If four fire on every line, none was missed.

use crate::model::{WATCHED_WORDS, WORDS_IN_LINE};
use statrs::function::factorial::binomial;
use std::sync::LazyLock;

/// The chance that a line with only one word in use has a watchpoint on it.
pub const MIN_DETECTION_CHANCE: f64 = WATCHED_WORDS as f64 / WORDS_IN_LINE as f64;
/// The iterations of expectation-maximisation. After this many, another moves the total by far less than its
/// noise.
const EM_ITERATIONS: usize = 80;

/// Amounts of memory, by how many of their watched words have fired.
pub type ByWordsFired = [f64; WATCHED_WORDS + 1];

/// For 1 to 8 words in use, the chance that 0 to 4 of the watched ones fire.
static CHANCES: LazyLock<[ByWordsFired; WORDS_IN_LINE]> = LazyLock::new(|| {
    let choose = |from: usize, count: usize| binomial(from as u64, count as u64);
    std::array::from_fn(|index| {
        let used = index + 1;
        std::array::from_fn(|fired| {
            choose(used, fired) * choose(WORDS_IN_LINE - used, WATCHED_WORDS - fired)
                / choose(WORDS_IN_LINE, WATCHED_WORDS)
        })
    })
});

/// The memory that was touched, whether or not a watchpoint fired. `seen[0]` is ignored, because it holds the
/// untouched memory too.
///
/// The result is the maximum-likelihood fit of a zero-truncated mixture, by expectation-maximisation.
pub fn touched(seen: &ByWordsFired) -> f64 {
    let (chances, all_seen) = (&*CHANCES, seen[1..].iter().sum::<f64>());
    if all_seen <= 0.0 {
        return 0.0;
    }
    // The memory that was seen, by the number of words that it has in use.
    let mut by_words_used = [all_seen / WORDS_IN_LINE as f64; WORDS_IN_LINE];
    let with_unseen = |by_words_used: &[f64; WORDS_IN_LINE]| -> [f64; WORDS_IN_LINE] {
        std::array::from_fn(|used| by_words_used[used] / (1.0 - chances[used][0]))
    };
    for _ in 0..EM_ITERATIONS {
        let all = with_unseen(&by_words_used);
        by_words_used = [0.0; WORDS_IN_LINE];
        for fired in (1..=WATCHED_WORDS).filter(|&fired| seen[fired] > 0.0) {
            let expected: f64 = all.iter().zip(chances).map(|(bytes, chance)| bytes * chance[fired]).sum();
            let scale = seen[fired] / expected;
            (0..WORDS_IN_LINE)
                .for_each(|used| by_words_used[used] += scale * all[used] * chances[used][fired]);
        }
    }
    with_unseen(&by_words_used).iter().sum()
}

/// The mean share of a touched line's words that are in use. Each has the same chance of a watchpoint.
pub fn used_share(seen: &ByWordsFired) -> f64 {
    let fired: f64 = seen.iter().enumerate().map(|(words, amount)| words as f64 * amount).sum();
    fired / WATCHED_WORDS as f64 / touched(seen)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// The estimated memory over the true memory, given the amounts that have 1 to 8 words in use.
    fn found(by_words_used: &[f64]) -> f64 {
        let seen = |fired: usize| {
            by_words_used.iter().zip(&*CHANCES).map(|(share, chance)| share * chance[fired]).sum()
        };
        touched(&std::array::from_fn(seen)) / by_words_used.iter().sum::<f64>()
    }

    #[test]
    fn lines_with_any_one_number_of_words_in_use_are_counted() {
        for used in 0..WORDS_IN_LINE {
            let mut by_words_used = [0.0; WORDS_IN_LINE];
            by_words_used[used] = 1.0;
            assert!((found(&by_words_used) - 1.0).abs() < 0.05, "{used}: {}", found(&by_words_used));
            let words = used_share(&CHANCES[used]) * WORDS_IN_LINE as f64;
            assert!((words / (used + 1) as f64 - 1.0).abs() < 0.06, "{used}: {words}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// Four observed counts can't determine eight shares, so no number of iterations is exact. The
        /// model's `SIZE_BIAS` rests on this bound.
        #[test]
        fn any_mix_is_counted_within_an_eighth(
            weights in prop::collection::vec(0.01..1.0f64, WORDS_IN_LINE),
        ) {
            let by_words_used: Vec<f64> = weights.iter().map(|weight| weight.powi(4)).collect();
            prop_assert!((found(&by_words_used) - 1.0).abs() < 0.125, "{}", found(&by_words_used));
        }
    }
}
