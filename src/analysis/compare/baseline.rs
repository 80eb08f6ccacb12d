//! Notices when a comparison's two sides may be the wrong way round: the baseline was taken because it came
//! first, but its name suggests the candidate.

use super::Side;
use super::pair::Pair;

/// Words in a side's name, from those that most suggest a baseline to those that suggest a candidate. A name
/// with none of them ranks with the empty list.
const WORDS_BY_RANK: [&[&str]; 4] = [
    &["old", "baseline", "base", "before", "control", "previous", "prev", "reference", "original"],
    &["current", "main", "master", "stable", "prod", "production"],
    &[],
    &["new", "candidate", "canary", "after", "next", "patched", "proposed", "treatment", "experiment", "rc"],
];

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

fn rank(name: &str) -> Option<usize> {
    let has_one_of = |known: &&[&str]| words(name).any(|word| known.contains(&word.as_str()));
    WORDS_BY_RANK.iter().position(has_one_of).or(WORDS_BY_RANK.iter().position(|known| known.is_empty()))
}

/// The numbers in a name such as `v2`, `gen13` or `1.25.3`. Other numbers, such as a clock speed, say nothing
/// about which side is the earlier.
fn version(name: &str) -> Option<Vec<u64>> {
    let numbers: Vec<u64> = name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect();
    let is_marked = words(name).next().is_some_and(|word| ["v", "gen", "version"].contains(&word.as_str()));
    (is_marked && !numbers.is_empty() || name.matches('.').count() > 1).then_some(numbers)
}

fn sounds_later(name: &str, other: &str) -> bool {
    let is_later_version = version(name).zip(version(other)).is_some_and(|(own, others)| own > others);
    rank(name) > rank(other) || rank(name) == rank(other) && is_later_version
}

/// Whether nobody chose the baseline, and the names suggest that the sides are the wrong way round.
pub fn is_in_doubt(sides: Pair<&Side>) -> bool {
    sides.baseline.is_default_baseline && sounds_later(&sides.baseline.name, &sides.candidate.name)
}

#[cfg(test)]
mod tests {
    use super::sounds_later;

    #[test]
    fn names_show_which_side_came_later() {
        let in_order = [
            ("old", "new"),
            ("Before", "a"),
            ("main", "pr-1234"),
            ("previous", "current"),
            ("abc123", "nginx_canary"),
            ("v1.9", "v1.10"),
            ("Gen 12", "Gen 13"),
            ("1.9.0", "1.25.3"),
        ];
        for (earlier, later) in in_order {
            assert!(sounds_later(later, earlier) && !sounds_later(earlier, later), "{earlier} {later}");
        }
        for (one, other) in [("a", "b"), ("1467", "1333"), ("golden", "renewal"), ("on", "off")] {
            assert!(!sounds_later(one, other) && !sounds_later(other, one), "{one} {other}");
        }
    }
}
