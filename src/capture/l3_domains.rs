//! Each L3 domain's own counters. They see every process, so they are context and belong to no request.

use super::perf::{self, CounterValue, PerfEvent};
use crate::host::Machine;
use crate::host::event_spec::SpecError;
use crate::model::{Event, EventUse, L3Domain, L3Traffic, Unsupported};
use crate::profiles::L3Events;
use std::collections::BTreeMap;

const NAME: &str = "l3-domains";

#[derive(Default)]
pub struct L3Counters {
    /// Each domain's events, in the order of `L3Traffic`'s fields, each with its last reading.
    domains: BTreeMap<u32, Vec<(PerfEvent, CounterValue)>>,
    latency_scale: u64,
    counted: bool,
}

impl L3Counters {
    /// Also returns an event that says what was opened, or why nothing was.
    pub fn open(machine: &Machine, events: &L3Events, domains: &[L3Domain]) -> (L3Counters, Event) {
        let spellings = [&events.accesses, &events.misses, &events.latency_sum, &events.latency_requests];
        let open = |spelling: &str, domain: &L3Domain| {
            let encoding = machine.encode(spelling).map_err(|error| match error {
                SpecError::Absent(why) if machine.core_pmu().is_some() => {
                    Unsupported::new(why, "try `modprobe amd_uncore`")
                }
                SpecError::Absent(why) => why,
                SpecError::Malformed(why) => Unsupported::because(why),
                SpecError::UnknownName => Unsupported::because(format!("`{spelling}` is no event")),
            })?;
            let cpu = domain.cpus.first().copied().unwrap_or(0);
            let event =
                PerfEvent::open(perf::attr(&encoding), cpu, None).map_err(|error| perf::explain(&error))?;
            Ok((event, CounterValue::default()))
        };
        let group = |domain: &L3Domain| {
            Ok((domain.id, spellings.iter().map(|s| open(s, domain)).collect::<Result<_, Unsupported>>()?))
        };
        let event = Event::new(NAME, EventUse::HostWide);
        match domains.iter().map(group).collect() {
            Ok(domains) => {
                let counters =
                    L3Counters { domains, latency_scale: events.latency_scale.into(), counted: false };
                (counters, Event { source: Some(events.misses.clone()), ..event })
            }
            Err(why) => (L3Counters::default(), Event { unavailable: Some(why), ..event }),
        }
    }

    /// Each domain's traffic since the last call. A domain whose counters did not run throughout is left out.
    pub fn take(&mut self) -> BTreeMap<u32, L3Traffic> {
        let advance = |(event, last): &mut (PerfEvent, CounterValue)| {
            let now = event.read()?;
            let then = std::mem::replace(last, now);
            let stopped = |reading: CounterValue| reading.enabled_ns.wrapping_sub(reading.running_ns);
            now.value.checked_sub(then.value).filter(|_| stopped(now) == stopped(then))
        };
        let mut traffic = BTreeMap::new();
        for (&id, events) in &mut self.domains {
            let counts: Vec<_> = events.iter_mut().map(advance).collect();
            if let [Some(accesses @ 1..), Some(misses), Some(sum), Some(timed_misses)] = counts[..] {
                traffic.insert(
                    id,
                    L3Traffic {
                        accesses,
                        misses,
                        latency: sum.saturating_mul(self.latency_scale),
                        timed_misses,
                    },
                );
            }
        }
        self.counted |= !traffic.is_empty();
        traffic
    }

    pub fn review(&self, events: &mut [Event]) {
        for event in events.iter_mut().filter(|event| event.usage == EventUse::HostWide && !self.counted) {
            event
                .unavailable
                .get_or_insert(Unsupported::because("its counters were taken, or counted nothing"));
        }
    }
}
