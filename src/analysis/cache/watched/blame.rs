//! Attributes misses to routes and functions, from the stack of the first touch of each watched cache line.
//!
//! A touch that came about t after its watchpoint was set would miss in a cache that holds only what the
//! thread touches in t (the *footprint* of t). So such touches are a sample of the misses in a cache of that
//! size.

use super::evidence::Evidence;
use super::footprint::{TIMES_NS, step_at};
use super::model::Model;
use super::touch::{Share, Touch};
use crate::analysis::blame::{Blame, MIN_SAMPLES, Tally, leaf};
use crate::analysis::cache::gains::{FunctionGain, MAX_FUNCTIONS, identity};
use crate::analysis::statistics::{effective_count, ratio};
use crate::model::{Estimate, Frame, LINE_BYTES, Recording};
use std::collections::{BTreeMap, HashMap};

/// A touch counts for a time if its wait is within this factor of that time. A larger factor gives more
/// touches, but blurs the cache size that they stand for.
const WAIT_TOLERANCE_FACTOR: f64 = 3.0;
/// Routes that are inferred from stacks count as at most this many observations, because more touches do not
/// reduce the error of the inference. The value is a judgement.
const INFERRED_OBSERVATIONS: f64 = 10.0;

fn is_near(touch: &Touch, ns: f64) -> bool {
    (ns / WAIT_TOLERANCE_FACTOR..ns * WAIT_TOLERANCE_FACTOR).contains(&touch.waited_ns)
}

/// Each route's share of the misses, indexed as `Evidence::routes` is and then by time step of the footprint.
#[derive(Clone)]
pub struct ShareTable(Vec<Vec<Share>>);

/// The routes' shares of all misses, and of those of private and of shared data.
pub struct RouteShares {
    pub all: ShareTable,
    pub private: ShareTable,
    pub shared: ShareTable,
}

/// A touch with the index of its route, or else with a weight for each route that it may be of.
struct RoutedTouch<'t> {
    touch: &'t Touch<'t>,
    route: Option<usize>,
    likely: &'t BTreeMap<usize, f64>,
}

/// Counts of the samples whose route is known, for each route index, by whole stack and by leaf function.
#[derive(Default)]
struct KnownRoutes<'r> {
    by_stack: HashMap<Vec<&'r Frame>, BTreeMap<usize, f64>>,
    by_leaf: HashMap<&'r Frame, BTreeMap<usize, f64>>,
}

impl RouteShares {
    /// Only some proxies' stacks show their request. For other proxies, a route is known only during a burst,
    /// while the request probes are attached. A touch with no route is shared among the routes that were
    /// sampled in the same code, or failing that among all routes by their CPU time.
    pub fn of<'r>(recordings: &[&'r Recording], evidence: &Evidence<'r>) -> RouteShares {
        let Evidence { routes, touches, .. } = evidence;
        if routes.len() == 1 {
            let all = ShareTable(vec![vec![Share { value: 1.0, error: 0.0 }; TIMES_NS.len()]]);
            return RouteShares { private: all.clone(), shared: all.clone(), all };
        }
        let indices: HashMap<&str, usize> = routes.iter().map(|route| route.name.as_str()).zip(0..).collect();
        let route_of = |recording: &Recording, sample| indices.get(recording.route_of(sample)?).copied();
        let mut known = KnownRoutes::default();
        for (recording, sample) in
            recordings.iter().flat_map(|&r| r.samples.iter().map(move |sample| (r, sample)))
        {
            let Some((route, leaf)) = route_of(recording, sample).zip(leaf(recording, sample)) else {
                continue;
            };
            *known
                .by_stack
                .entry(recording.frames_of(sample).collect())
                .or_default()
                .entry(route)
                .or_default() += 1.0;
            *known.by_leaf.entry(leaf).or_default().entry(route).or_default() += 1.0;
        }
        let by_time: BTreeMap<usize, f64> =
            routes.iter().map(|route| route.share * route.cpu_ns).enumerate().collect();
        let likely_routes = |touch: &Touch<'r>| {
            let same_stack = known.by_stack.get(&touch.recording.frames_of(touch.sample).collect::<Vec<_>>());
            same_stack.or_else(|| known.by_leaf.get(touch.function()?)).unwrap_or(&by_time)
        };
        let routed: Vec<_> = touches
            .iter()
            .map(|touch| RoutedTouch {
                touch,
                route: route_of(touch.recording, touch.sample),
                likely: likely_routes(touch),
            })
            .collect();
        // A line whose sharing is unknown counts in both tables, so the private one leaves out only the lines
        // that are known to be shared, and the reverse.
        let without = |is_shared: Option<bool>| {
            let wanted = routed
                .iter()
                .filter(|routed| is_shared.is_none() || routed.touch.line.is_shared != is_shared);
            ShareTable::of(&Vec::from_iter(wanted), &by_time)
        };
        RouteShares { all: without(None), private: without(Some(true)), shared: without(Some(false)) }
    }
}

impl ShareTable {
    /// `by_time` has every route's share of the CPU time, which stands in where there is no touch.
    fn of(routed: &[&RoutedTouch], by_time: &BTreeMap<usize, f64>) -> ShareTable {
        let mut shares = vec![Vec::new(); by_time.len()];
        for &ns in TIMES_NS.iter() {
            let near = || routed.iter().filter(|routed| is_near(routed.touch, ns));
            let (mut bytes, mut inferred_bytes) = (vec![0.0; by_time.len()], 0.0);
            let spread = |bytes: &mut [f64], amount: f64, over: &BTreeMap<usize, f64>| {
                let all: f64 = over.values().sum();
                over.iter().for_each(|(&route, weight)| bytes[route] += amount * weight / all);
            };
            for RoutedTouch { touch, route, likely } in near() {
                match route {
                    Some(route) => bytes[*route] += touch.bytes,
                    None => {
                        spread(&mut bytes, touch.bytes, likely);
                        inferred_bytes += touch.bytes;
                    }
                }
            }
            if near().next().is_none() {
                spread(&mut bytes, 1.0, by_time);
            }
            let all = bytes.iter().sum::<f64>();
            let count = effective_count(near().map(|routed| routed.touch.bytes));
            let observations = 1.0 / (1.0 / count + (inferred_bytes / all).powi(2) / INFERRED_OBSERVATIONS);
            shares
                .iter_mut()
                .zip(bytes)
                .for_each(|(route_shares, bytes)| route_shares.push(Share::of(bytes / all, observations)));
        }
        ShareTable(shares)
    }

    /// A route's share of the misses in a cache that a thread fills in this much CPU time.
    pub fn at(&self, route: usize, ns: f64) -> Share {
        self.0[route][step_at(ns).min(TIMES_NS.len() - 1)]
    }
}

/// The touches that would miss in a cache of half the working set. Each comes with the nanoseconds of misses
/// that it stands for in a second of CPU time. Figures of the model are medians over its Monte Carlo draws.
pub fn missed_touches<'t, 'r>(touches: &'t [Touch<'r>], model: &Model) -> Vec<(&'t Touch<'r>, f64)> {
    let half_bytes = model.median(|draw| (draw.working_set.bytes + draw.code_bytes) / 2.0).value;
    let ns = model.median(|draw| draw.curve.footprint.ns_to(half_bytes)).value.max(TIMES_NS[0]);
    let ns_per_byte = 1e9 * model.median(|draw| draw.miss_ns).value
        / LINE_BYTES as f64
        / (ns * WAIT_TOLERANCE_FACTOR - ns / WAIT_TOLERANCE_FACTOR);
    touches
        .iter()
        .filter(|touch| is_near(touch, ns))
        .map(|touch| (touch, touch.bytes * ns_per_byte))
        .collect()
}

/// The functions that have the most of these misses, largest share first.
pub fn functions(missed: &[(&Touch, f64)]) -> Vec<FunctionGain> {
    let mut by_function = BTreeMap::<_, Tally>::new();
    for &(touch, ns) in missed {
        if let Some(blame) = Blame::of(touch.recording, touch.sample) {
            by_function.entry(identity(blame.function)).or_default().add(&blame, ns, 1);
        }
    }
    let weights = || missed.iter().map(|&(_, ns)| ns);
    let all_ns = weights().sum::<f64>();
    let observations = effective_count(weights());
    let function = |((name, kind), tally): (_, Tally)| {
        let share =
            Share::of(ratio(tally.weight, all_ns).filter(|_| tally.samples >= MIN_SAMPLES)?, observations);
        let share = Estimate::new(share.value, share.moved_by(-2.0), share.moved_by(2.0));
        Some(FunctionGain { name, kind, share, hotspot: tally.hotspot() })
    };
    let mut functions: Vec<_> = by_function.into_iter().filter_map(function).collect();
    functions.sort_by(|a, b| b.share.value.total_cmp(&a.share.value));
    functions.truncate(MAX_FUNCTIONS);
    functions
}
