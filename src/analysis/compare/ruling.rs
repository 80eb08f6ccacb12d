//! Defines a ruling: the result of holding one figure of a candidate to one rule of a policy.

use super::caution::Caution;
use super::note::Note;
use super::pair::Pair;
use super::{Key, OptionalInterval, Side};
use schemars::JsonSchema;
use serde::Serialize;

/// The outcome of a rule or of a whole policy. The values are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Inconclusive,
    Fail,
}

/// The result of applying one rule to one metric. A ruling with no limits is an objection to the data as a
/// whole, and its name is `files`, `runs` or `routes`.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Ruling {
    #[serde(flatten)]
    pub key: Key,
    /// The lowest ratio that the rule allows.
    pub min: Option<f64>,
    /// The highest ratio that the rule allows.
    pub max: Option<f64>,
    /// The lowest value that the rule allows the candidate, in `unit`.
    pub at_least: Option<f64>,
    /// The highest value that the rule allows the candidate, in `unit`.
    pub at_most: Option<f64>,
    /// The unit of a limit on the candidate's own value. It is empty for a plain number.
    pub unit: Option<String>,
    /// Where the limit comes from.
    pub source: Option<String>,
    pub ratio: Option<OptionalInterval>,
    /// The candidate's own value in `unit`, where the rule limits that.
    pub value: Option<OptionalInterval>,
    /// The outcome, which is null where an optional rule's metric was not measured.
    pub verdict: Option<Verdict>,
    #[schemars(with = "Option<String>")]
    pub note: Option<Note>,
    /// About how many runs or hosts each side would need in all, to settle an inconclusive verdict.
    pub units_needed: Option<usize>,
}

impl Ruling {
    pub(super) fn concluded(self, verdict: Verdict, note: Option<Note>) -> Ruling {
        Ruling { verdict: Some(verdict), note, ..self }
    }

    pub(super) fn inconclusive(self, why: Note) -> Ruling {
        self.concluded(Verdict::Inconclusive, Some(why))
    }

    /// Takes back the verdict, because the sides may be the wrong way round.
    pub(super) fn withhold(&mut self, sides: Pair<&Side>) {
        if self.verdict.is_some() {
            self.verdict = Some(Verdict::Inconclusive);
            self.note = Some(Note::BaselineInDoubt { likely: sides.candidate.name.clone() });
            self.units_needed = None;
        }
    }

    /// A warning, if the rule's metric is not there and a name like it is.
    pub(super) fn misspelling(&self) -> Option<Caution> {
        let Some(Note::NotMeasured { suggestion: Some(suggestion) }) = &self.note else { return None };
        Some(Caution::MisspeltMetric { metric: self.key.name.clone(), suggestion: suggestion.clone() })
    }
}
