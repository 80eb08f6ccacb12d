//! Finds faults in a comparison's data that a policy's rules would miss, since they see only what was
//! measured: a damaged file, a recording that failed its own check, a run in which nothing was answered, or a
//! route that one side lacks. Each keeps a policy from passing.

use super::note::Note;
use super::pair::{Pair, Role};
use super::recorded::Runs;
use super::{Key, Ruling, Side, Verdict};
use crate::analysis::reliability::discrepancies;
use crate::model::Totals;
use crate::profiles::{Policy, Profiles};
use std::collections::BTreeSet;

/// The most routes that one note lists, so that it stays a sentence.
const MAX_ROUTES_NAMED: usize = 5;
/// Fewer requests than this could all be from the tail of a healthy route's latency.
const MIN_HUNG_REQUESTS: u64 = 10;

fn objection(subject: &str, verdict: Verdict, why: Note) -> Ruling {
    Ruling { key: Key { name: subject.into(), ..Key::default() }, ..Ruling::default() }
        .concluded(verdict, Some(why))
}

fn damaged_files(side: &Side) -> impl Iterator<Item = Ruling> {
    side.recordings.iter().filter_map(|recording| {
        let why = Note::Damaged { file: recording.file.clone(), damage: recording.damage? };
        Some(objection("files", Verdict::Inconclusive, why))
    })
}

fn unreliable_runs(runs: &Runs, role: Role, profiles: &Profiles) -> impl Iterator<Item = Ruling> {
    runs.sides[role].iter().filter_map(|run| {
        let why = discrepancies(run.recording, &run.whole, profiles)?.into_iter().next()?;
        Some(objection(
            "runs",
            Verdict::Inconclusive,
            Note::Unreliable { file: run.recording.file.clone(), why },
        ))
    })
}

/// Objects to each run that answered no request. A candidate that left requests waiting fails. Any other such
/// run may have had no traffic, so it is inconclusive.
fn silent_runs(runs: &Runs, role: Role) -> impl Iterator<Item = Ruling> {
    let is_silent = |totals: &Totals| totals.routes.values().all(|route| route.times.counted() == 0.0);
    runs.sides[role].iter().filter(move |run| is_silent(&run.whole)).map(move |run| {
        let has_hung =
            role == Role::Candidate && run.whole.failures().is_some_and(|found| found.unanswered > 0.0);
        let verdict = if has_hung { Verdict::Fail } else { Verdict::Inconclusive };
        objection("runs", verdict, Note::NothingAnswered { file: run.recording.file.clone() })
    })
}

/// Finds the routes that the baseline answers and the candidate leaves waiting. A short period of probing
/// can't tell such a route from a slow one, but the baseline's latency can.
fn hung_routes(runs: &Runs) -> impl Iterator<Item = Ruling> {
    runs.pooled[Role::Baseline].routes.iter().filter_map(|(route, healthy)| {
        let in_runs = runs.sides[Role::Candidate].iter().filter_map(|run| run.whole.routes.get(route));
        let requests = in_runs.fold(0, |all: u64, found| all.saturating_add(found.hung_requests(healthy)));
        let why = Note::RouteHung { route: route.clone(), requests };
        (requests >= MIN_HUNG_REQUESTS).then(|| objection("routes", Verdict::Fail, why))
    })
}

fn lacking_routes<'n>(
    side: Role,
    routes: impl Iterator<Item = &'n String>,
    share: Option<f64>,
) -> Option<Ruling> {
    let routes: Vec<_> = routes.take(MAX_ROUTES_NAMED).cloned().collect();
    (!routes.is_empty())
        .then(|| objection("routes", Verdict::Inconclusive, Note::RoutesLacking { side, routes, share }))
}

pub fn objections(policy: &Policy, sides: Pair<&Side>, runs: &Runs, profiles: &Profiles) -> Vec<Ruling> {
    let outside_routes = sides
        .map(|side| side.figures.iter().filter_map(|figure| figure.route.as_ref()).collect::<BTreeSet<_>>());
    let mut found = Vec::from_iter(hung_routes(runs).take(MAX_ROUTES_NAMED));
    for role in [Role::Candidate, Role::Baseline] {
        found.extend(damaged_files(sides[role]).chain(silent_runs(runs, role)));
        found.extend(unreliable_runs(runs, role, profiles));
        let lacking = runs.routes_only_on(role.other());
        let share = lacking.values().sum();
        if share > policy.max_unshared() {
            found.extend(lacking_routes(role, lacking.into_keys(), Some(share)));
        }
        // A spreadsheet does not say what share of the requests a route has, so any allowance covers it.
        if policy.max_unshared() == 0.0 {
            let lacking = outside_routes[role.other()].difference(&outside_routes[role]);
            found.extend(lacking_routes(role, lacking.copied(), None));
        }
    }
    found
}
