//! Adds up the samples that are charged to each function, and ranks the functions.

use super::Blame;
use crate::analysis::statistics::ratio;
use std::collections::BTreeMap;

/// The fewest samples for which a function is named. With fewer, twice the sampling error is over 70% of its
/// share.
pub const MIN_SAMPLES: u64 = 8;
/// A function's hottest line, or its heaviest callee, is named only if it has this share of the function's
/// time. The value is a judgement.
const NOTABLE_SHARE: f64 = 0.25;

/// Where in a function its time goes.
#[derive(Clone, Debug, Default)]
pub struct Hotspot {
    /// The hottest line, as `file:line`.
    pub line: Option<String>,
    /// The library function or the kernel's work that takes the most time, with its share of the function's.
    pub callee: Option<(String, f64)>,
}

/// The weight that is charged to one function.
#[derive(Default)]
pub struct Tally {
    pub weight: f64,
    pub samples: u64,
    by_line: BTreeMap<String, f64>,
    by_callee: BTreeMap<String, f64>,
}

impl Tally {
    pub fn add(&mut self, blame: &Blame, weight: f64, samples: u64) {
        self.weight += weight;
        self.samples = self.samples.saturating_add(samples);
        if let Some(line) = blame.line {
            let path = blame.function.file.as_deref().unwrap_or(&blame.function.module);
            let file = path.rsplit('/').next().unwrap_or(path);
            *self.by_line.entry(format!("{file}:{line}")).or_default() += weight;
        }
        if let Some(callee) = &blame.callee {
            *self.by_callee.entry(callee.clone()).or_default() += weight;
        }
    }

    pub fn hotspot(&self) -> Hotspot {
        let notable = |weights: &BTreeMap<String, f64>| {
            let (name, &weight) = weights.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
            Some((name.clone(), ratio(weight, self.weight).filter(|&share| share >= NOTABLE_SHARE)?))
        };
        Hotspot { line: notable(&self.by_line).map(|(line, _)| line), callee: notable(&self.by_callee) }
    }
}

/// A function with the time of the library and kernel code that it calls.
#[derive(Clone, Debug)]
pub struct Culprit {
    pub name: String,
    /// The function's share of all the weight that was added.
    pub share: f64,
    pub samples: u64,
    pub hotspot: Hotspot,
}

/// The weight that is charged to each function, by its name.
#[derive(Default)]
pub struct Culprits {
    tallies: BTreeMap<String, Tally>,
    /// All the weight, with that which no function was charged for.
    pub weight: f64,
    pub samples: u64,
}

impl Culprits {
    pub fn add(&mut self, blame: Option<&Blame>, weight: f64, samples: u64) {
        self.weight += weight;
        self.samples = self.samples.saturating_add(samples);
        if let Some(blame) = blame {
            self.tallies.entry(blame.function.label()).or_default().add(blame, weight, samples);
        }
    }

    fn all(&self) -> impl Iterator<Item = Culprit> {
        self.tallies.iter().filter_map(|(name, tally)| {
            let share = ratio(tally.weight, self.weight)?;
            Some(Culprit { name: name.clone(), share, samples: tally.samples, hotspot: tally.hotspot() })
        })
    }

    /// Every function, heaviest first.
    pub fn by_weight(&self) -> Vec<Culprit> {
        let mut all: Vec<_> = self.all().collect();
        all.sort_by(|a, b| b.share.total_cmp(&a.share));
        all
    }

    /// The functions that have at least `MIN_SAMPLES`, heaviest first.
    pub fn ranked(&self) -> Vec<Culprit> {
        self.by_weight().into_iter().filter(|culprit| culprit.samples >= MIN_SAMPLES).collect()
    }

    /// The function with the most weight, however few its samples. It suits samples that are all of one event.
    pub fn heaviest(&self) -> Option<Culprit> {
        self.all().max_by(|a, b| a.share.total_cmp(&b.share))
    }
}
