//! Holds one value for each side of a comparison: the baseline and the candidate.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, Default)]
pub struct Pair<T> {
    pub baseline: T,
    pub candidate: T,
}

/// Which of a comparison's two sides something belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Baseline,
    Candidate,
}

impl Role {
    pub const BOTH: [Role; 2] = [Role::Baseline, Role::Candidate];

    pub fn other(self) -> Role {
        if self == Role::Baseline { Role::Candidate } else { Role::Baseline }
    }

    pub fn name(self) -> &'static str {
        if self == Role::Baseline { "baseline" } else { "candidate" }
    }
}

impl<T> Pair<T> {
    pub fn from_fn(mut of: impl FnMut(Role) -> T) -> Pair<T> {
        Pair { baseline: of(Role::Baseline), candidate: of(Role::Candidate) }
    }

    pub fn map<'p, U>(&'p self, mut convert: impl FnMut(&'p T) -> U) -> Pair<U> {
        Pair::from_fn(|role| convert(&self[role]))
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        [&self.baseline, &self.candidate].into_iter()
    }
}

impl<T> Pair<Option<T>> {
    /// Both values, if neither is absent.
    pub fn both(self) -> Option<Pair<T>> {
        Some(Pair { baseline: self.baseline?, candidate: self.candidate? })
    }
}

impl<T> Index<Role> for Pair<T> {
    type Output = T;

    fn index(&self, role: Role) -> &T {
        if role == Role::Baseline { &self.baseline } else { &self.candidate }
    }
}

impl<T> IndexMut<Role> for Pair<T> {
    fn index_mut(&mut self, role: Role) -> &mut T {
        if role == Role::Baseline { &mut self.baseline } else { &mut self.candidate }
    }
}
