//! Divides a program's CPU time into parts that sum to the whole, and finds the code to blame in each.
//!
//! Work on connections and garbage collection are told by samples. So are routes, where every sample knows its
//! route. Otherwise, and wherever every request was timed, the routes' shares come from the request probes.

use super::blame::{Blame, Culprit, Culprits, is_in_probe};
use super::profile::Profile;
use super::statistics::ratio;
use crate::model::{LuaMode, Quantity, Recording, STREAM_ROUTE, Sample, Totals};
use crate::profiles::{Profiles, StackPattern};
use std::collections::BTreeMap;

/// The fewest samples from which the shares of routes are taken. With 30, a share's standard error is at most
/// nine points.
const MIN_SAMPLES_FOR_SHARES: u64 = 30;
/// Requests that were probed for this share of the time give better shares than samples do. The value is a
/// judgement: a much lower one would let a few bursts of probing stand for the whole run.
pub(super) const MOSTLY_PROBED: f64 = 0.9;

/// What CPU time is spent on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Route(String),
    Handshakes,
    /// Connections that are passed on as bare TCP or UDP.
    Streams,
    /// QUIC's packets, apart from the requests that they carry.
    Quic,
    /// Lua's garbage collection, whichever request set it off.
    Collection,
    /// All that belongs to no request, such as the event loop and timers.
    Rest,
}

impl Work {
    /// Whether the work is for a connection, and so charged to no request.
    pub fn is_on_connections(&self) -> bool {
        matches!(self, Work::Handshakes | Work::Streams | Work::Quic)
    }
}

/// Tells what each sample was spent on.
#[derive(Debug, Default)]
pub struct Classifier {
    /// TLS libraries are stripped and their entry points end in tail calls, so a handshake is recognised by
    /// the proxy's functions that call it.
    handshakes: Vec<StackPattern>,
    quic: Vec<StackPattern>,
}

impl Classifier {
    pub fn new(profiles: &Profiles) -> Classifier {
        let by_name = StackPattern { with: vec!["handshake".into()], without: Vec::new() };
        let known = profiles.proxies.iter().filter_map(|proxy| proxy.handshake.clone());
        let quic = profiles.proxies.iter().filter_map(|proxy| proxy.quic.clone()).collect();
        Classifier { handshakes: known.chain([by_name]).collect(), quic }
    }

    /// Returns `None` for a sample in one of cachelens's own probes.
    pub fn work_of(&self, recording: &Recording, sample: &Sample) -> Option<Work> {
        let names = recording.frames_of(sample).filter_map(|frame| frame.name.as_deref());
        let has = |part: &String| names.clone().any(|name| name.contains(part));
        let matches =
            |pattern: &StackPattern| pattern.with.iter().all(has) && !pattern.without.iter().any(has);
        // A proxy may serve a waiting request from inside the handshake's handler, so a route comes first.
        Some(match recording.route_of(sample) {
            _ if is_in_probe(recording, sample) => return None,
            _ if sample.lua == Some(LuaMode::Gc) => Work::Collection,
            Some(STREAM_ROUTE) => Work::Streams,
            Some(route) => Work::Route(route.into()),
            None if self.quic.iter().any(matches) => Work::Quic,
            None if self.handshakes.iter().any(matches) => Work::Handshakes,
            None => Work::Rest,
        })
    }
}

#[derive(Debug)]
pub struct CpuPart {
    pub work: Work,
    /// The share of the CPU time, without that of cachelens's probes.
    pub share: f64,
    pub samples: u64,
    /// The functions to blame, with their shares of this part.
    pub culprits: Vec<Culprit>,
}

#[derive(Debug, Default)]
pub struct Breakdown {
    /// The parts, largest first. Their shares sum to 1.
    pub parts: Vec<CpuPart>,
    /// The functions to blame, with their shares of all the CPU time.
    pub culprits: Vec<Culprit>,
    pub samples: u64,
    classifier: Classifier,
}

/// Divides the share that is neither work on connections nor collection among the routes and the rest, in proportion
/// to the time that the request probes charged.
fn divide_by_probes(shares: &mut BTreeMap<Work, f64>, totals: &Totals) -> Option<()> {
    let route_ns = totals
        .routes
        .iter()
        .filter_map(|(name, route)| Some((name, route.net_cpu_ns()? * route.requests_begun())));
    let all_routes_ns = Some(route_ns.clone().map(|(_, ns)| ns).sum::<f64>()).filter(|&ns| ns > 0.0)?;
    shares.retain(|work, _| work.is_on_connections() || *work == Work::Collection);
    let to_divide = (1.0 - shares.values().sum::<f64>()).max(0.0);
    let quantities = &totals.quantities;
    let probed_ns =
        quantities.get_or_zero(Quantity::ProbedTargetCpu) - quantities.get_or_zero(Quantity::Probes);
    // The probes charge collection to requests, so it is taken from each in proportion.
    let on_connections: f64 =
        shares.iter().filter(|(work, _)| work.is_on_connections()).map(|(_, share)| share).sum();
    let whole_ns = all_routes_ns.max(probed_ns * (1.0 - on_connections));
    shares.extend(route_ns.map(|(name, ns)| (Work::Route(name.clone()), to_divide * ns / whole_ns)));
    shares.insert(Work::Rest, to_divide * (1.0 - all_routes_ns / whole_ns));
    Some(())
}

impl Breakdown {
    /// `totals` must be those of `recordings`.
    pub fn of(recordings: &[&Recording], totals: &Totals, profiles: &Profiles) -> Breakdown {
        let classifier = Classifier::new(profiles);
        let (mut all, mut by_work) = (Culprits::default(), BTreeMap::<Work, Culprits>::new());
        for &recording in recordings {
            for sample in recording.distinct_cpu_samples() {
                let Some(work) = classifier.work_of(recording, &sample) else { continue };
                let blame = Blame::of(recording, &sample);
                for culprits in [&mut all, by_work.entry(work).or_default()] {
                    culprits.add(blame.as_ref(), sample.period as f64, sample.count());
                }
            }
        }
        let share = |(work, part): (&Work, &Culprits)| Some((work.clone(), ratio(part.weight, all.weight)?));
        let mut shares: BTreeMap<_, _> = by_work.iter().filter_map(share).collect();
        if all.samples < MIN_SAMPLES_FOR_SHARES
            || totals.measured_share() >= MOSTLY_PROBED
            || recordings.iter().any(|recording| recording.meta.routes_need_probes)
        {
            divide_by_probes(&mut shares, totals);
        }
        shares.retain(|_, share| *share > 0.0);
        // A route that was timed has a part, even if no sample fell in it.
        for name in totals.routes.keys() {
            shares.entry(Work::Route(name.clone())).or_default();
        }
        let part = |(work, share)| {
            let sampled = by_work.remove(&work).unwrap_or_default();
            CpuPart { work, share, samples: sampled.samples, culprits: sampled.ranked() }
        };
        let mut parts: Vec<_> = shares.into_iter().map(part).collect();
        parts.sort_by(|a, b| b.share.total_cmp(&a.share));
        Breakdown { parts, culprits: all.ranked(), samples: all.samples, classifier }
    }

    /// The functions to blame for a route's time.
    pub fn culprits_of(&self, route: &str) -> &[Culprit] {
        let is_route = |part: &&CpuPart| matches!(&part.work, Work::Route(name) if name == route);
        self.parts.iter().find(is_route).map_or(&[], |part| &part.culprits)
    }

    /// The CPU profile of one kind of work, or of all.
    pub(super) fn profile<'r>(
        &self,
        recordings: &[&'r Recording],
        work: Option<&Work>,
    ) -> Option<Profile<'r>> {
        Profile::of_cpu_time(recordings, |recording, sample| {
            self.classifier
                .work_of(recording, sample)
                .is_some_and(|found| work.is_none_or(|work| *work == found))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Histogram, RouteId, RouteWindow, Window};
    use crate::testing::sampled;

    fn shares(recording: &Recording) -> Vec<(Work, u64)> {
        let found = Breakdown::of(&[recording], &Totals::of(recording), &Profiles::load(None).unwrap());
        found.parts.into_iter().map(|part| (part.work, (100.0 * part.share).round() as u64)).collect()
    }

    #[test]
    fn the_parts_sum_to_the_whole_whether_samples_or_probes_tell_the_routes() {
        let stacks =
            [("app`serve", 30), ("app`ssl_handshake", 60), ("app`poll", 10), ("app`serve;k`exc_int3", 50)];
        let mut recording = sampled(&stacks);
        recording.routes = vec!["/a".into()];
        recording.samples[..30].iter_mut().for_each(|sample| sample.route = Some(RouteId(0)));
        let expected = [(Work::Handshakes, 60), (Work::Route("/a".into()), 30), (Work::Rest, 10)];
        assert_eq!(shares(&recording), expected);

        recording.samples.iter_mut().for_each(|sample| sample.route = None);
        recording.meta.routes_need_probes = true;
        let time = Histogram::from_iter([30]);
        let route =
            RouteWindow { requests: 1, cpu_ns: time.clone(), wall_ns: time, ..RouteWindow::default() };
        recording.windows = vec![Window {
            duration_ns: 1000,
            probed_ns: 100,
            target_cpu_ns: Some(1000),
            routes: [(RouteId(0), route)].into(),
            ..Window::default()
        }];
        assert_eq!(shares(&recording), expected);
    }
}
