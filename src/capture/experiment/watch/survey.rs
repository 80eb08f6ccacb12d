//! Surveys each watched process, to guess which of its cache lines are in use.
//!
//! A survey takes a cohort (a random sample of resident lines), and a timer in `bpf/survey.h` times several
//! reads of each line. A quick read came from a cache. The results sort the cohort into strata, from which
//! lines are picked to watch, and then the next cohort is drawn.

use super::cohort::{Candidate, HeatMap, Strata};
use crate::capture::perf::{self, Attr, PerfEvent};
use crate::capture::programs::{Programs, types};
use crate::capture::records::Plain;
use crate::host::Machine;
use crate::host::clock::{now_ns, thread_cpu_ns};
use crate::model::{Pid, SURVEY_PASSES};
use crate::target::resident::{self, Resident};
use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags};
use perf_event_open_sys::bindings as sys;
use std::os::fd::AsFd;

/// The period of the survey's timer. It is about 250 Hz, and out of step with the kernel's own tick.
pub const TICK_NS: u64 = 4_037_000;
/// The least time between listings of a process's resident pages, which change slowly.
const RELIST_NS: u64 = 2_000_000_000;
/// The most of one CPU that listing pages may take, over all processes. A large process is listed less often
/// to stay within it.
const RELIST_CPU_SHARE: f64 = 0.005;

/// The timers that run the survey, one on each CPU. A thread's own timer would cost it at every context
/// switch.
pub struct SurveyTimers {
    _timers: Vec<PerfEvent>,
}

impl SurveyTimers {
    pub fn start(programs: &Programs) -> Result<SurveyTimers> {
        let mut attr =
            Attr { size: size_of::<Attr>() as u32, type_: sys::PERF_TYPE_SOFTWARE, ..Attr::default() };
        attr.config = sys::PERF_COUNT_SW_CPU_CLOCK.into();
        attr.sample_period = TICK_NS;
        let open = |cpu| {
            let timer = PerfEvent::open(attr, cpu, None)?;
            timer.set_program(programs.skeleton.progs.cl_survey.as_fd()).and(Ok(timer))
        };
        let timers: std::io::Result<_> = Machine::this().online_cpus().into_iter().map(open).collect();
        let refused = |error| perf::explain(&error).within("can't start the survey's timer");
        Ok(SurveyTimers { _timers: timers.map_err(refused)? })
    }
}

/// The survey of one process.
pub struct Survey {
    pid: Pid,
    /// The survey's index in the BPF map `cl_surveys`.
    pub slot: u32,
    pub resident: Resident,
    relist_at_ns: u64,
    heat: HeatMap,
    /// The cohort that BPF is timing.
    pending: Vec<Candidate>,
    /// The last cohort that BPF finished, by stratum.
    pub strata: Option<Strata>,
}

impl Survey {
    pub fn new(pid: Pid, slot: u32) -> Survey {
        let (resident, heat, pending) = Default::default();
        Survey { pid, slot, resident, relist_at_ns: 0, heat, pending, strata: None }
    }

    /// If BPF has finished the pending cohort, sorts it into strata and starts the next. `processes` is the
    /// number being surveyed, which share the CPU time allowed for listing pages.
    pub fn advance(
        &mut self,
        programs: &Programs,
        processes: usize,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let (maps, slot) = (&programs.skeleton.maps, self.slot.to_ne_bytes());
        if !self.pending.is_empty() {
            let table =
                types::survey::from_bytes(&maps.cl_surveys.lookup(&slot, MapFlags::ANY)?.unwrap_or_default());
            if table.reads < u64::from(SURVEY_PASSES) * table.addresses.len() as u64 {
                return Ok(());
            }
            self.strata = Some(self.heat.stratify(&self.pending, &table.cached));
        }
        if now_ns() >= self.relist_at_ns {
            let before_ns = thread_cpu_ns();
            self.resident = resident::list(self.pid).unwrap_or_default();
            let affordable_interval_ns =
                (thread_cpu_ns() - before_ns) as f64 * processes as f64 / RELIST_CPU_SHARE;
            self.relist_at_ns = now_ns() + RELIST_NS.max(affordable_interval_ns as u64);
        }
        let mut table = types::survey::from_bytes(&[]);
        self.pending = self.heat.draw(&self.resident.runs, table.addresses.len(), random);
        table.addresses.iter_mut().zip(&self.pending).for_each(|(address, line)| *address = line.address);
        maps.cl_surveys.update(&slot, table.as_bytes(), MapFlags::ANY)?;
        Ok(maps.cl_surveyed.update(&self.pid.to_key(), &slot, MapFlags::ANY)?)
    }

    pub fn end(&self, programs: &Programs) {
        let _ = programs.skeleton.maps.cl_surveyed.delete(&self.pid.to_key());
    }
}
