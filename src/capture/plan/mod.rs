//! Decides which perf events to open: which encoding serves each event name on this CPU, and how the counted
//! events are grouped to fit the PMU.

use super::perf::{self, Attr};
use crate::host::Machine;
use crate::host::event_spec::{Encoding, SpecError, generic_names};
use crate::model::{Event, EventId, EventUse, StallFormula, Unsupported, did_you_mean};
use crate::profiles::{EventDef, EventProfile, L3Events, Profiles};
use anyhow::{Result, bail, ensure};
use perf_event_open_sys::bindings as sys;

/// The most sampled events. The value must equal `MAX_SAMPLERS` in `bpf/shared/limits.h`.
pub const MAX_SAMPLERS: usize = 8;
/// The most counted events, which is `MAX_METERS` in `bpf/shared/limits.h` less one for CPU time.
const MAX_COUNTERS: usize = 15;
/// The default sampling rate is just off 100 Hz, so that it does not fall into step with timers.
const DEFAULT_HZ: u64 = 99;
/// The kernel runs the timer of a software clock event no faster than this.
const MIN_CLOCK_PERIOD_NS: u64 = 10_000;
/// A cache experiment samples this often, so that several samples land in the millisecond or so in which the
/// target refills the cache after an eviction.
const EXPERIMENT_PERIOD_NS: u64 = 100_000;
/// Linux refuses a shorter period for `ibs_op`.
const MIN_IBS_PERIOD: u64 = 0x90;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Frequency(u64),
    Period(u64),
}

/// What a recording does to learn how the target depends on cache.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CacheWork {
    #[default]
    Nothing,
    /// Watchpoints take the miss curve, within the budget of an ordinary recording.
    MissCurve,
    /// An experiment has the recording to itself, and may disturb the target.
    Experiment,
}

impl CacheWork {
    /// The part of a recording's budget that the watchpoints have. The rest keeps requests measured and stacks sampled.
    pub fn share_of_budget(self) -> f64 {
        if self == CacheWork::MissCurve { 0.5 } else { 0.0 }
    }
}

/// The events and the sampling rate that the user asked for, beside the defaults.
#[derive(Clone, Default)]
pub struct EventOptions {
    pub sample: Vec<String>,
    pub count: Vec<String>,
    pub rate: Option<Rate>,
    pub cache_work: CacheWork,
}

impl EventOptions {
    /// Whether the user chose the sampled events or their rate.
    pub fn chooses_sampling(&self) -> bool {
        self.rate.is_some() || !self.sample.is_empty()
    }
}

#[derive(Clone, Debug)]
pub struct Sampler {
    pub event: EventId,
    pub encoding: Encoding,
    pub rate: Rate,
    /// An auxiliary event that must lead the sampled event's group, as `mem-loads-aux` must on Sapphire
    /// Rapids.
    pub leader: Option<Encoding>,
}

#[derive(Clone, Debug)]
pub struct Counter {
    pub event: EventId,
    pub encoding: Encoding,
}

/// Counters that are on the hardware together or not at all.
#[derive(Clone, Debug)]
pub struct Group {
    pub counters: Vec<Counter>,
    /// Whether the group shares the hardware with other groups, each of which counts for a second in turn.
    pub is_multiplexed: bool,
}

/// The perf events to open for a recording.
#[derive(Default)]
pub struct Plan {
    pub cache_work: CacheWork,
    /// Every event that was asked for, available or not, indexed by `EventId`.
    pub events: Vec<Event>,
    pub samplers: Vec<Sampler>,
    pub groups: Vec<Group>,
    pub memory_stalls: Option<StallFormula>,
    pub l3_domains: Option<L3Events>,
}

impl Sampler {
    /// The attributes of a group whose last event samples.
    pub fn attrs(&self) -> Vec<Attr> {
        let mut attr = perf::attr(&self.encoding);
        attr.set_precise_ip(self.encoding.precise.into());
        // A frequency and a period share one field of the attributes.
        let (Rate::Frequency(rate) | Rate::Period(rate)) = self.rate;
        attr.sample_period = rate;
        attr.set_freq(matches!(self.rate, Rate::Frequency(_)).into());
        // There is no ring buffer, but drivers read only the fields that are asked for.
        if self.encoding.ibs {
            attr.sample_type |= u64::from(sys::PERF_SAMPLE_RAW);
        }
        if self.encoding.precise > 0 {
            // Without a call chain the kernel refuses our program, and batches PEBS records past it.
            let fields = sys::PERF_SAMPLE_ADDR | sys::PERF_SAMPLE_DATA_SRC | sys::PERF_SAMPLE_WEIGHT_STRUCT;
            attr.sample_type |= u64::from(fields | sys::PERF_SAMPLE_CALLCHAIN);
        }
        let mut attrs: Vec<Attr> = self.leader.iter().map(perf::attr).chain([attr]).collect();
        attrs[0].set_disabled(1);
        attrs
    }
}

impl Group {
    /// The attributes of the group's events. Only a leader may be pinned, and it pins the rest.
    pub fn attrs(&self) -> Vec<Attr> {
        let mut attrs: Vec<Attr> =
            self.counters.iter().map(|counter| perf::attr(&counter.encoding)).collect();
        attrs[0].set_pinned(1);
        attrs[0].set_disabled(1);
        attrs
    }
}

/// A function that tries to open a group of events, and returns the reason if the group does not open.
pub type TryOpen<'t> = &'t dyn Fn(&[Attr]) -> Result<(), Unsupported>;

struct Planner<'p> {
    machine: &'p Machine,
    profiles: &'p Profiles,
    profile: EventProfile,
    try_open: TryOpen<'p>,
    plan: Plan,
}

impl Plan {
    pub fn make(
        machine: &Machine,
        profiles: &Profiles,
        wanted: &EventOptions,
        try_open: TryOpen,
    ) -> Result<Plan> {
        let profile = profiles.events_for(&machine.cpu_id());
        let user_named_events = !wanted.sample.is_empty();
        let sampled =
            distinct(Event::CPU_TIME, if user_named_events { &wanted.sample } else { &profile.sample }, &[]);
        let fills = (wanted.cache_work == CacheWork::Experiment
            && profile.events.contains_key(Event::L3_FILLS))
        .then(|| Event::L3_FILLS.to_owned());
        let counted = distinct(Event::CYCLES, &[fills.as_slice(), &profile.count].concat(), &wanted.count);
        let has_cache_work = wanted.cache_work != CacheWork::Nothing;
        let max_sampled = MAX_SAMPLERS - usize::from(has_cache_work);
        ensure!(sampled.len() <= max_sampled, "too many -e events; the most is {}", max_sampled - 1);
        ensure!(
            counted.len() <= MAX_COUNTERS,
            "too many --count events; drop {}",
            counted.len() - MAX_COUNTERS
        );

        let mut planner = Planner { machine, profiles, profile, try_open, plan: Plan::default() };
        for name in &sampled {
            let is_cpu_time = name == Event::CPU_TIME;
            let rate = wanted.rate.filter(|rate| {
                // A frequency would pick context switches by time, and the weights of off-CPU samples would
                // be wrong.
                let is_suitable = name != Event::OFF_CPU || matches!(rate, Rate::Period(_));
                is_suitable && wanted.sample.contains(name)
                    || is_cpu_time && (!user_named_events || matches!(rate, Rate::Frequency(_)))
            });
            planner.add_sampler(name, rate)?;
        }
        if has_cache_work {
            planner.add_experiment_sampler();
        }
        let counters = counted.iter().map(|name| planner.counter(name)).collect::<Result<Vec<_>>>()?;
        planner.add_groups(counters.into_iter().flatten().collect());
        let EventProfile { memory_stalls, l3_domains, .. } = planner.profile;
        Ok(Plan { memory_stalls, l3_domains, cache_work: wanted.cache_work, ..planner.plan })
    }

    /// The number of the meter that best counts the lines fetched from beyond L3. Meters are the quantities
    /// that BPF charges to requests: number 0 is CPU time, and the counters follow.
    pub fn fill_meter(&self) -> Option<u32> {
        let meter = |name| self.counters().position(|(_, counter)| self.events[counter.event].name == name);
        meter(Event::L3_FILLS).or(meter(Event::L3_MISSES)).map(|index| index as u32 + 1)
    }

    /// Every counter with its group, in the order of their meters, which start at 1.
    pub fn counters(&self) -> impl Iterator<Item = (&Group, &Counter)> {
        self.groups.iter().flat_map(|group| group.counters.iter().map(move |counter| (group, counter)))
    }
}

/// Concatenates the event names in order, without duplicates.
fn distinct(first: &str, second: &[String], third: &[String]) -> Vec<String> {
    let mut names = vec![first.to_owned()];
    for name in second.iter().chain(third) {
        if !names.contains(name) {
            names.push(name.clone());
        }
    }
    names
}

impl Planner<'_> {
    /// Adds the named event to the plan, and returns what `build` makes of the first of its perf spellings
    /// that works. If none works, the event is marked unavailable with the first reason.
    fn resolve<T>(
        &mut self,
        name: &str,
        usage: EventUse,
        build: impl Fn(&Self, EventId, Encoding, &EventDef) -> Result<T, Unsupported>,
    ) -> Result<Option<T>> {
        let index = EventId(self.plan.events.len() as u32);
        let as_typed = EventDef { perf: vec![name.into()], ..EventDef::default() };
        let definition = self.profile.events.get(name).unwrap_or(&as_typed);
        let (mut event, mut built) = (Event::new(name, usage), None);
        for spelling in &definition.perf {
            let encoding = match self.machine.encode(spelling) {
                Ok(encoding) => Ok(encoding),
                Err(SpecError::Absent(why)) => Err(why),
                Err(SpecError::Malformed(why)) => bail!("bad event `{spelling}`: {why}"),
                Err(SpecError::UnknownName) => Err(self.why_undefined(spelling)?),
            };
            match encoding.and_then(|encoding| build(self, index, encoding, definition)) {
                Ok(value) => {
                    event.source = Some(spelling.clone());
                    event.unavailable = None;
                    built = Some(value);
                    event.caveats = definition.caveats.clone();
                    if name == "cache-misses" {
                        event.caveats.push("this generic event is an L2 miss on Zen and an L1 miss on Arm; for L3 use l3-misses".into());
                    }
                    break;
                }
                Err(why) => event.unavailable = event.unavailable.or(Some(why)),
            }
        }
        self.plan.events.push(event);
        Ok(built)
    }

    /// Returns why an event that only other CPUs' profiles define is unavailable here. A name that no profile
    /// defines is an error.
    fn why_undefined(&self, name: &str) -> Result<Unsupported> {
        let known = self.profiles.event_names();
        if !known.contains(&name) {
            bail!(
                "unknown event `{name}`; {}",
                did_you_mean(name, known.into_iter().chain(generic_names().map(|name| name as &str)))
            );
        }
        Ok(match self.machine.core_pmu() {
            None => Unsupported::because(crate::host::event_spec::NO_PMU),
            Some(_) => Unsupported::new(
                format!("no encoding of it is known for {}", self.profile.title),
                "add one with --profiles",
            ),
        })
    }

    fn add_sampler(&mut self, name: &str, rate: Option<Rate>) -> Result<()> {
        let limit =
            self.machine.read("proc/sys/kernel/perf_event_max_sample_rate").and_then(|hz| hz.parse().ok());
        let clamp_rate = |rate, encoding: &Encoding| match rate {
            Rate::Frequency(hz) => Rate::Frequency(hz.min(limit.unwrap_or(hz))),
            Rate::Period(ns) if encoding.is_clock() => Rate::Period(ns.max(MIN_CLOCK_PERIOD_NS)),
            Rate::Period(ops) if encoding.ibs => Rate::Period(ops.max(MIN_IBS_PERIOD) & !0xf),
            Rate::Period(_) => rate,
        };
        let sampler = self.resolve(name, EventUse::Sampled, |planner, event, encoding, definition| {
            let rate = rate.or(definition.period.map(Rate::Period)).unwrap_or(Rate::Frequency(DEFAULT_HZ));
            if encoding.ibs && planner.plan.samplers.iter().any(|other| other.encoding.ibs) {
                return Err(Unsupported::new(
                    "a CPU samples one IBS event at a time",
                    "record it separately",
                ));
            }
            let leader = definition.leader.as_ref().and_then(|leader| planner.machine.encode(leader).ok());
            let sampler = Sampler { event, rate: clamp_rate(rate, &encoding), encoding, leader };
            (planner.try_open)(&sampler.attrs()).map(|()| sampler)
        })?;
        let Some(sampler) = sampler else { return Ok(()) };
        let event = &mut self.plan.events[sampler.event];
        event.caveats.extend(sampler.encoding.bias(event.source.as_deref().unwrap_or_default()));
        if rate.is_some_and(|rate| rate != sampler.rate) {
            let actual_rate = match sampler.rate {
                Rate::Frequency(hz) => format!("{hz} Hz"),
                Rate::Period(period) => format!("a period of {period}"),
            };
            event.caveats.push(format!("the kernel limits sampling to {actual_rate}"));
        }
        self.plan.samplers.push(sampler);
        Ok(())
    }

    /// Adds a much faster copy of the CPU-time sampler.
    fn add_experiment_sampler(&mut self) {
        let Some(timer) =
            self.plan.samplers.first().filter(|first| first.event == EventId::CPU_TIME).cloned()
        else {
            return;
        };
        let event = EventId(self.plan.events.len() as u32);
        let source = self.plan.events[0].source.clone();
        self.plan.events.push(Event { source, ..Event::new(Event::CACHE_SENSITIVITY, EventUse::Experiment) });
        self.plan.samplers.push(Sampler { event, rate: Rate::Period(EXPERIMENT_PERIOD_NS), ..timer });
    }

    /// Resolves a counted event, and says whether it has a fixed hardware counter of its own.
    fn counter(&mut self, name: &str) -> Result<Option<(Counter, bool)>> {
        self.resolve(name, EventUse::Counted, |planner, event, encoding, definition| {
            (planner.try_open)(&[perf::attr(&encoding)])?;
            Ok((Counter { event, encoding }, definition.fixed_counter))
        })
    }

    /// Groups the counters, each of which comes with whether it has a fixed hardware counter. If the PMU is
    /// too small for all, the fixed counters (or else the first counter) always count, and the rest are
    /// multiplexed. A cache experiment needs its count of L3 fills throughout, so that event always counts
    /// too, unless it would leave the rest no counter.
    fn add_groups(&mut self, counters: Vec<(Counter, bool)>) {
        let watchdog = self.machine.read("proc/sys/kernel/nmi_watchdog").as_deref() == Some("1");
        let on_core = self.plan.samplers.iter().filter(|sampler| sampler.encoding.on_core);
        let samplers: usize = on_core.map(|sampler| sampler.attrs().len()).sum();
        let taken = samplers + usize::from(watchdog && self.profile.watchdog_takes_counter);
        let mut free = self.profile.counters.saturating_sub(taken).max(1);

        let (mut resident, mut general_purpose) = (Vec::new(), Vec::new());
        for (counter, fixed) in counters {
            match (counter.encoding.on_core, fixed) {
                (false, _) => self.plan.groups.push(Group { counters: vec![counter], is_multiplexed: false }),
                (true, true) => resident.push(counter),
                (true, false) => general_purpose.push(counter),
            }
        }
        let is_fills = |counter: &Counter| self.plan.events[counter.event].name == Event::L3_FILLS;
        if general_purpose.len() <= free {
            resident.append(&mut general_purpose);
        }
        while free > 1 && general_purpose.first().is_some_and(|next| resident.is_empty() || is_fills(next)) {
            resident.push(general_purpose.remove(0));
            free -= 1;
        }
        let multiplexed = general_purpose
            .chunks(free)
            .map(|counters| Group { counters: counters.into(), is_multiplexed: true });
        for group in [Group { counters: resident, is_multiplexed: false }].into_iter().chain(multiplexed) {
            if group.counters.is_empty() {
                continue;
            }
            match (self.try_open)(&group.attrs()) {
                Ok(()) => self.plan.groups.push(group),
                Err(why) => {
                    for counter in &group.counters {
                        self.plan.events[counter.event].unavailable =
                            Some(why.clone().within("its group does not fit"));
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
