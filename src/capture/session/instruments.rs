//! Holds all that is read once in each window (about a second of a recording): the BPF histograms, the perf
//! counters, the uncore L3 counters and the host's sensors.

use crate::capture::calibrate;
use crate::capture::counters::Counters;
use crate::capture::l3_domains::L3Counters;
use crate::capture::ledger::Ledger;
use crate::capture::peers;
use crate::capture::plan::Plan;
use crate::capture::probe_cost::ProbeCost;
use crate::capture::programs::Programs;
use crate::capture::routes::Routes;
use crate::capture::uprobes::LinkCloser;
use crate::capture::workers::Workers;
use crate::host::Machine;
use crate::host::sensors::Sensors;
use crate::model::{Event, Host, Meta, Window};
use anyhow::Result;
use std::sync::atomic::Ordering::SeqCst;

pub struct Instruments {
    pub plan: Plan,
    pub counters: Counters,
    /// The reader of the histograms and the overhead counters that BPF fills.
    pub ledger: Ledger,
    pub sensors: Sensors,
    l3: L3Counters,
    workers: Workers,
}

impl Instruments {
    pub fn open(mut plan: Plan, programs: &Programs, machine: &Machine, host: &Host) -> Result<Instruments> {
        let counters = Counters::open(&plan, programs, &machine.online_cpus())?;
        let ledger = Ledger::new(programs, &plan, host)?;
        let opened =
            plan.l3_domains.as_ref().map(|events| L3Counters::open(machine, events, &host.l3_domains));
        let (l3, l3_event) = opened.unzip();
        plan.events.extend(l3_event);
        Ok(Instruments {
            plan,
            counters,
            ledger,
            sensors: Sensors::open(machine, host.sockets),
            l3: l3.unwrap_or_default(),
            workers: Workers::new(programs, host),
        })
    }

    /// Measures what a probe hit costs, and notes in each counted event how much a hit adds to it.
    pub fn calibrate(
        &mut self,
        programs: &Programs,
        closer: &mut LinkCloser,
        in_proxy: bool,
    ) -> Result<ProbeCost> {
        let cost = calibrate::measure(programs, &self.ledger, &mut self.counters, closer, in_proxy)?;
        self.ledger.take_tallies(programs, &cost);
        programs.hook_entry_ns().store(cost.hook_ns as u32, SeqCst);
        for (&event, &amount) in &cost.counted {
            let event = &mut self.plan.events[event];
            // The amounts are for back-to-back hits. Among other work a hit takes more cycles.
            let slowdown = if event.name == Event::CYCLES { cost.hit_ns / cost.bare_hit_ns } else { 1.0 };
            event.per_probe_hit = Some(amount * slowdown);
        }
        Ok(cost)
    }

    /// Discards the per-thread totals, which hold the calibration's dummy requests.
    pub fn forget_workers(&mut self, programs: &Programs) {
        self.workers.take(programs, false);
    }

    /// Makes the host's readings count from now.
    pub fn zero_host_readings(&mut self) {
        self.l3.take();
        self.sensors.take(0);
    }

    /// Returns a window with all that BPF and the L3 counters have counted since the last call.
    pub fn take_window(
        &mut self,
        programs: &Programs,
        routes: &mut Routes,
        cost: &ProbeCost,
        is_last: bool,
    ) -> Window {
        let mut window = self.ledger.take_tallies(programs, cost);
        window.l3 = self.l3.take();
        window.peers = peers::take(programs);
        // Route numbers that are free for reuse are found first, so that the costs taken below include their
        // last requests.
        let drained = routes.find_drained(programs);
        // The histograms are double-buffered, and the last window must drain both halves.
        for _ in 0..if is_last { 2 } else { 1 } {
            for (kernel_id, costs) in self.ledger.take_routes(programs) {
                window.routes.entry(routes.index(programs, kernel_id)).or_default().merge(&costs);
                routes.note_cost(kernel_id, costs.cpu_ns.sum().saturating_sub(costs.probe_ns));
            }
        }
        if !is_last {
            routes.make_room(programs, &drained);
        }
        if !window.routes.is_empty() {
            window.workers = self.workers.take(programs, self.ledger.has_run_delay);
        }
        window
    }

    /// Marks the events that turned out not to work.
    pub fn note_event_faults(&mut self) {
        self.l3.note_event_faults(&mut self.plan.events);
        self.counters.note_event_faults(&mut self.plan.events);
    }

    pub fn describe(&self, meta: &mut Meta) {
        meta.events = self.plan.events.clone();
        meta.memory_stalls = self.plan.memory_stalls.clone();
        meta.l3_latency_unit = self.plan.l3_domains.as_ref().map(|events| events.latency_unit.clone());
    }
}
