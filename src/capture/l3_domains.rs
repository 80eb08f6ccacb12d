//! Reads the uncore counters of each L3 domain, which is a set of CPUs that share one L3 cache. The counters
//! see every process, so they describe the host and are charged to no request.

use super::perf::{self, CounterValue, PerfEvent};
use crate::host::Machine;
use crate::host::event_spec::SpecError;
use crate::model::{Event, EventUse, L3Domain, L3Traffic, Unsupported};
use crate::profiles::L3Events;
use std::collections::BTreeMap;

const EVENT_NAME: &str = "l3-domains";

#[derive(Default)]
pub struct L3Counters {
    /// Each domain's events, in the order of `L3Traffic`'s fields, each with its last reading.
    domains: BTreeMap<u32, Vec<(PerfEvent, CounterValue)>>,
    /// The factor by which the raw latency counter is multiplied, from the CPU's event profile.
    latency_scale: u64,
    /// Whether any domain has given a usable reading.
    has_counted: bool,
}

impl L3Counters {
    /// Opens the counters of every domain. The returned `Event` says what was opened, or why nothing was.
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
        let open_domain = |domain: &L3Domain| {
            Ok((domain.id, spellings.iter().map(|s| open(s, domain)).collect::<Result<_, Unsupported>>()?))
        };
        let event = Event::new(EVENT_NAME, EventUse::HostWide);
        match domains.iter().map(open_domain).collect() {
            Ok(domains) => {
                let counters =
                    L3Counters { domains, latency_scale: events.latency_scale.into(), has_counted: false };
                (counters, Event { source: Some(events.misses.clone()), ..event })
            }
            Err(why) => (L3Counters::default(), Event { unavailable: Some(why), ..event }),
        }
    }

    /// Each domain's traffic since the last call. A domain whose counters did not run throughout is left out.
    pub fn take(&mut self) -> BTreeMap<u32, L3Traffic> {
        let read_delta = |(event, last): &mut (PerfEvent, CounterValue)| {
            let now = event.read()?;
            let previous = std::mem::replace(last, now);
            let stopped_ns = |reading: CounterValue| reading.enabled_ns.wrapping_sub(reading.running_ns);
            now.value.checked_sub(previous.value).filter(|_| stopped_ns(now) == stopped_ns(previous))
        };
        let mut traffic = BTreeMap::new();
        for (&id, events) in &mut self.domains {
            let counts: Vec<_> = events.iter_mut().map(read_delta).collect();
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
        self.has_counted |= !traffic.is_empty();
        traffic
    }

    /// Marks the host-wide event as unavailable if no domain ever gave a usable reading.
    pub fn note_event_faults(&self, events: &mut [Event]) {
        for event in events.iter_mut().filter(|event| event.usage == EventUse::HostWide && !self.has_counted)
        {
            event
                .unavailable
                .get_or_insert(Unsupported::because("its counters were taken, or counted nothing"));
        }
    }
}
