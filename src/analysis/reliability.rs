//! Checks a recording's accounting of requests against independent measurements, called witnesses: the
//! traffic on the sockets, the scheduler's CPU time, and the samples' stacks.
//!
//! A probe in the wrong place fails silently, and its figures look like any others. Each limit here is a
//! judgement, set well outside what the working builds of `cargo xtask builds` give, and well inside what
//! their broken ones do.

use super::breakdown::{Classifier, MOSTLY_PROBED, Work};
use super::sentence::serialize_as_display;
use super::statistics::ratio;
use crate::model::units::percent;
use crate::model::{Accounting, Loss, Quantity, Recording, Sample, Totals, Witness};
use crate::profiles::Profiles;
use std::fmt;

/// A check needs at least this many requests or samples.
const MIN_COUNT: u64 = 50;
/// The least share of the plain-text requests on the sockets that the probes must see. A server refuses a few
/// before they start.
const MIN_SHARE_OF_PLAIN: f64 = 0.8;
/// The same share for encrypted turns, in which a client sends enough under TLS, after an answer, to be a
/// request. Not all of them are requests.
const MIN_SHARE_OF_ENCRYPTED: f64 = 0.5;
/// The fewest hits per request for a probe that every request should reach. One hit may serve several
/// pipelined requests.
const MIN_SHARE_OF_HITS: f64 = 0.5;
/// The unpaired starts and ends that are excused for each request in flight as the probes come out. About one
/// is expected, and the rest is a margin chosen by judgement.
const UNPAIRED_PER_EDGE_REQUEST: u64 = 3;
/// Beyond those, one unpaired start or end is allowed for this many requests that ended. The value is a
/// judgement: a much higher one would fail a recording for a few stray losses.
const ENDED_PER_UNPAIRED: u64 = 4;
/// The largest share of samples whose time may be charged elsewhere than to the route that their stack shows.
const MAX_DIFFERING_SHARE: f64 = 0.2;
/// The factor by which the charged time may depart from the scheduler's. Some kernels leave interrupts out of
/// theirs.
const MAX_TIME_FACTOR: f64 = 2.0;
/// The least share of its CPU time that a server must spend on requests, where only its traffic is followed.
const MIN_SHARE_BY_TRAFFIC: f64 = 0.1;
/// Times are compared only if the target used this much CPU.
const MIN_CPU_NS: f64 = 200e6;

/// One way in which the accounting disagrees with a witness.
#[derive(Clone, Debug, PartialEq)]
pub enum Discrepancy {
    MissedRequests { seen: u64, sent: u64 },
    MissedEncrypted { seen: u64, turns: u64 },
    Unpaired { seen: u64, unpaired: u64 },
    SilentProbe { seen: u64, hits: u64 },
    WrongRequests { share: f64 },
    Overcharged { share: f64 },
    Undercharged { share: f64 },
}

impl fmt::Display for Discrepancy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Discrepancy::MissedRequests { seen, sent } => {
                write!(f, "clients sent {sent} requests, and the probes saw {seen}")
            }
            Discrepancy::MissedEncrypted { seen, turns } => write!(
                f,
                "clients sent {turns} encrypted messages, and the probes saw {seen} requests; the rest are missed, or are another protocol's"
            ),
            Discrepancy::Unpaired { seen, unpaired } => {
                write!(f, "{unpaired} requests had only a start or only an end, and {seen} had both")
            }
            Discrepancy::SilentProbe { seen, hits } => {
                write!(f, "a probe that every request should reach had {hits} hits for {seen} requests")
            }
            Discrepancy::WrongRequests { share } => {
                write!(
                    f,
                    "{} of samples were not charged to the route that their stacks show",
                    percent(share)
                )
            }
            Discrepancy::Overcharged { share } => {
                write!(
                    f,
                    "requests were charged {} of the CPU time that the scheduler counted",
                    percent(share)
                )
            }
            Discrepancy::Undercharged { share } => {
                write!(
                    f,
                    "only {} of the CPU time that the scheduler counted could be tied to a request",
                    percent(share)
                )
            }
        }
    }
}

serialize_as_display!(Discrepancy);

/// The shares of the sampled CPU time that are in requests, and in work on connections.
struct SampledShares {
    samples: u64,
    in_requests: f64,
    on_connections: f64,
    has_streams: bool,
}

impl SampledShares {
    fn of(recording: &Recording, profiles: &Profiles) -> SampledShares {
        let (classifier, samples) = (Classifier::new(profiles), recording.distinct_cpu_samples());
        let works = Vec::from_iter(
            samples.iter().filter_map(|sample| Some((classifier.work_of(recording, sample)?, sample))),
        );
        let ns = |wanted: fn(&Work) -> bool| {
            works.iter().filter(|(work, _)| wanted(work)).map(|(_, sample)| sample.period as f64).sum::<f64>()
        };
        let share = |wanted| ratio(ns(wanted), ns(|_| true)).unwrap_or(0.0);
        SampledShares {
            samples: samples.iter().map(Sample::count).fold(0, u64::saturating_add),
            in_requests: share(|work| matches!(work, Work::Route(_))),
            on_connections: share(Work::is_on_connections),
            has_streams: share(|work| *work == Work::Streams) > 0.0,
        }
    }
}

/// The accounting's counts of requests beside its witnesses'. They add up over windows, so the agent can
/// check a recording as it goes without keeping it.
#[derive(Default)]
pub struct Counts {
    witness: Option<Witness>,
    ended: u64,
    untimed: u64,
    outlasted: u64,
    /// The requests that had only a start or only an end.
    unpaired: u64,
    /// Whether the proxy passes streams on unread. They may well be HTTP, so the sockets are then no witness.
    pub has_streams: bool,
}

impl Counts {
    /// Adds the totals of some windows (about a second each), and what the witnesses saw in them.
    pub fn add(&mut self, witness: Option<Witness>, totals: &Totals) {
        self.witness = self.witness.into_iter().chain(witness).reduce(Witness::plus);
        for route in totals.routes.values() {
            self.ended = self.ended.saturating_add(route.times.requests);
            self.untimed = self.untimed.saturating_add(route.times.untimed);
            self.outlasted = self.outlasted.saturating_add(route.outlasted.requests);
        }
        let lost = [Loss::NoStart, Loss::NoEnd].iter().filter_map(|loss| totals.losses.get(loss).copied());
        self.unpaired = lost.fold(self.unpaired, u64::saturating_add);
    }

    /// Returns `None` if there has been no witness.
    pub fn discrepancies(&self) -> Option<Vec<Discrepancy>> {
        let (witness, &Counts { ended, untimed, outlasted, unpaired, .. }) = (self.witness?, self);
        let seen = ended.saturating_add(untimed).saturating_add(outlasted);
        let begun = seen.saturating_add(witness.cut_off);
        let falls_short = |found: u64, expected: u64, share: f64| {
            expected >= MIN_COUNT && (found as f64) < share * expected as f64
        };
        // The requests in flight as the probes go in have no start. They are about as many as are cut off
        // when the probes come out.
        let at_edges = witness.cut_off.saturating_add(outlasted).saturating_mul(UNPAIRED_PER_EDGE_REQUEST);
        let (sent, turns) = (witness.request_lines, witness.encrypted_turns);
        let missed = (falls_short(begun, sent, MIN_SHARE_OF_PLAIN)
            .then_some(Discrepancy::MissedRequests { seen, sent }))
        .or(falls_short(begun, turns, MIN_SHARE_OF_ENCRYPTED)
            .then_some(Discrepancy::MissedEncrypted { seen, turns }));
        let differing = ratio(witness.samples_differing as f64, witness.samples_compared as f64);
        let found = [
            missed.filter(|_| !self.has_streams),
            (unpaired.saturating_sub(at_edges) > MIN_COUNT.max(ended / ENDED_PER_UNPAIRED))
                .then_some(Discrepancy::Unpaired { seen: ended, unpaired }),
            (witness.every_request_hits.filter(|&hits| falls_short(hits, ended, MIN_SHARE_OF_HITS)))
                .map(|hits| Discrepancy::SilentProbe { seen: ended, hits }),
            (differing.filter(|&share| witness.samples_compared >= MIN_COUNT && share > MAX_DIFFERING_SHARE))
                .map(|share| Discrepancy::WrongRequests { share }),
        ];
        Some(found.into_iter().flatten().collect())
    }
}

/// Compares the CPU time that was charged to requests with the scheduler's count.
fn check_cpu_time(recording: &Recording, totals: &Totals, sampled: &SampledShares) -> Option<Discrepancy> {
    let quantities = &totals.quantities;
    let is_whole = totals.measured_share() >= MOSTLY_PROBED
        && totals.routes.values().all(|route| route.outlasted.requests == 0);
    let scheduled_ns = quantities.get(Quantity::TargetCpu).filter(|&ns| ns >= MIN_CPU_NS)?;
    let charged_ns: f64 = totals.routes.values().map(|route| route.times.cpu_ns.sum() as f64).sum();
    let share = charged_ns / (scheduled_ns + quantities.get_or_zero(Quantity::Stolen));
    let least = match recording.meta.accounting {
        Accounting::Traffic => MIN_SHARE_BY_TRAFFIC * (1.0 - sampled.on_connections),
        _ if sampled.samples >= MIN_COUNT => sampled.in_requests / MAX_TIME_FACTOR,
        _ => 0.0,
    };
    if share > MAX_TIME_FACTOR {
        Some(Discrepancy::Overcharged { share })
    } else {
        (is_whole && share < least).then_some(Discrepancy::Undercharged { share })
    }
}

/// Returns `None` for a recording that has no witness, as one from an older release or a fleet's sum has
/// none.
pub fn discrepancies(
    recording: &Recording,
    totals: &Totals,
    profiles: &Profiles,
) -> Option<Vec<Discrepancy>> {
    let witness = recording.windows.iter().filter_map(|window| window.witness).reduce(Witness::plus)?;
    recording.meta.proxy.as_ref()?;
    let sampled = SampledShares::of(recording, profiles);
    let mut counts = Counts { has_streams: sampled.has_streams, ..Counts::default() };
    counts.add(Some(witness), totals);
    Some(counts.discrepancies()?.into_iter().chain(check_cpu_time(recording, totals, &sampled)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Histogram, Meta, RouteId, RouteWindow, Window};

    /// The discrepancies of a second in which 1,000 requests were charged half of the CPU time, after
    /// `change`.
    fn found(change: impl FnOnce(&mut Window, &mut Witness)) -> Option<Vec<Discrepancy>> {
        let time = Histogram::from_iter([500_000; 1000]);
        let route =
            RouteWindow { requests: 1000, cpu_ns: time.clone(), wall_ns: time, ..RouteWindow::default() };
        let second = 1_000_000_000;
        let mut window = Window {
            duration_ns: second,
            probed_ns: second,
            target_cpu_ns: Some(second),
            routes: [(RouteId(0), route)].into(),
            ..Window::default()
        };
        let mut witness =
            Witness { request_lines: 1010, every_request_hits: Some(4000), ..Witness::default() };
        change(&mut window, &mut witness);
        let recording = Recording {
            meta: Meta { proxy: Some("any".into()), accounting: Accounting::Traffic, ..Meta::default() },
            routes: vec!["/a".into()],
            windows: vec![Window { witness: Some(witness), ..window }],
            ..Recording::default()
        };
        discrepancies(&recording, &Totals::of(&recording), &Profiles::load(None).unwrap())
    }

    #[test]
    fn each_witness_can_object_alone() {
        use Discrepancy::*;
        assert_eq!(found(|_, _| ()), Some(vec![]));
        assert_eq!(
            found(|_, witness| witness.request_lines = 1300),
            Some(vec![MissedRequests { seen: 1000, sent: 1300 }])
        );
        assert_eq!(found(|_, witness| (witness.request_lines, witness.cut_off) = (1300, 200)), Some(vec![]));
        assert_eq!(
            found(|_, witness| witness.encrypted_turns = 2100),
            Some(vec![MissedEncrypted { seen: 1000, turns: 2100 }])
        );
        assert_eq!(
            found(|_, witness| witness.every_request_hits = Some(3)),
            Some(vec![SilentProbe { seen: 1000, hits: 3 }])
        );
        assert_eq!(
            found(|_, witness| (witness.samples_compared, witness.samples_differing) = (100, 50)),
            Some(vec![WrongRequests { share: 0.5 }])
        );
        assert_eq!(
            found(|window, _| window.losses = [(Loss::NoEnd, 900)].into()),
            Some(vec![Unpaired { seen: 1000, unpaired: 900 }])
        );
        assert_eq!(
            found(|window, _| window.target_cpu_ns = Some(200_000_000)),
            Some(vec![Overcharged { share: 2.5 }])
        );
        assert_eq!(
            found(|window, _| window.target_cpu_ns = Some(10_000_000_000)),
            Some(vec![Undercharged { share: 0.05 }])
        );
    }
}
