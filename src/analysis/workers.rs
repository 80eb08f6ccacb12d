//! The target's work, by thread and by L3 domain.

use super::statistics::ratio;
use crate::model::{Pid, Recording, Tid};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet, HashMap};

#[derive(Debug, Serialize, JsonSchema)]
pub struct Work {
    /// The CPUs that were kept busy, by the samples.
    pub cpus: Option<f64>,
    /// The number of requests that were measured.
    pub requests: u64,
    /// The mean CPU time of a request, without the probes' share.
    pub cpu_ns: Option<f64>,
    /// Of the time for which it could run, the share for which it had no CPU.
    pub runnable_share: Option<f64>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Worker {
    pub pid: Pid,
    pub tid: Tid,
    pub name: Option<String>,
    pub domains: BTreeSet<u32>,
    #[serde(flatten)]
    pub work: Work,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Domain {
    pub domain: u32,
    pub workers: usize,
    #[serde(flatten)]
    pub work: Work,
}

#[derive(Default)]
struct Sums<'r> {
    name: Option<&'r str>,
    sampled_ns: f64,
    requests: f64,
    cpu_ns: f64,
    running_ns: f64,
    runnable_ns: Option<f64>,
}

/// One thread, in one of the L3 domains that it ran in.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    pid: Pid,
    tid: Tid,
    domain: Option<u32>,
}

type Cells<'r> = BTreeMap<Place, Sums<'r>>;

fn cells(recording: &Recording) -> Cells<'_> {
    let mut cells = Cells::new();
    for worker in recording.windows.iter().flat_map(|window| &window.workers) {
        let sums =
            cells.entry(Place { pid: worker.pid, tid: worker.tid, domain: worker.domain }).or_default();
        sums.requests += worker.requests as f64;
        sums.cpu_ns += worker.cpu_ns as f64;
        sums.running_ns += worker.running_ns as f64;
        sums.runnable_ns = worker.runnable_ns.map(|ns| ns as f64 + sums.runnable_ns.unwrap_or(0.0));
    }
    let domains = recording.meta.host.l3_domains.iter();
    let domain_of: HashMap<u32, u32> =
        domains.flat_map(|domain| domain.cpus.iter().map(|&cpu| (cpu, domain.id))).collect();
    for sample in recording.cpu_samples() {
        let domain = sample.cpu.and_then(|cpu| domain_of.get(&cpu).copied());
        let sums = cells.entry(Place { pid: sample.pid, tid: sample.tid, domain }).or_default();
        sums.sampled_ns += sample.period as f64;
        sums.name = Some(&recording.threads[sample.thread as usize]);
    }
    cells
}

fn work(parts: &[&Sums], duration_ns: f64) -> Work {
    let sum = |field: fn(&Sums) -> f64| parts.iter().map(|part| field(part)).sum::<f64>();
    let runnable_ns = parts.iter().filter_map(|part| part.runnable_ns).reduce(|a, b| a + b);
    Work {
        cpus: ratio(sum(|part| part.sampled_ns), duration_ns).filter(|&cpus| cpus > 0.0),
        requests: sum(|part| part.requests) as u64,
        cpu_ns: ratio(sum(|part| part.cpu_ns), sum(|part| part.requests)),
        runnable_share: runnable_ns.and_then(|ns| ratio(ns, ns + sum(|part| part.running_ns))),
    }
}

/// The work of each thread, busiest first, and that of each L3 domain.
pub fn of(recording: &Recording) -> (Vec<Worker>, Vec<Domain>) {
    let cells = cells(recording);
    let duration_ns = recording.total(|window| window.duration_ns);
    let mut threads = BTreeMap::<_, (BTreeSet<u32>, Vec<&Sums>)>::new();
    let mut domains = BTreeMap::<u32, Vec<&Sums>>::new();
    for (&Place { pid, tid, domain }, sums) in &cells {
        let (its_domains, its_sums) = threads.entry((pid, tid)).or_default();
        its_sums.push(sums);
        if let Some(domain) = domain {
            its_domains.insert(domain);
            domains.entry(domain).or_default().push(sums);
        }
    }
    let worker = |((pid, tid), (domains, parts)): (_, (_, Vec<&Sums>))| {
        let name = parts.iter().find_map(|part| part.name).map(String::from);
        Worker { pid, tid, name, domains, work: work(&parts, duration_ns) }
    };
    let mut workers: Vec<_> = threads.into_iter().map(worker).collect();
    workers.sort_by(|a, b| b.work.cpus.unwrap_or(0.0).total_cmp(&a.work.cpus.unwrap_or(0.0)));
    let domain = |(domain, parts): (u32, Vec<&Sums>)| Domain {
        domain,
        workers: parts.len(),
        work: work(&parts, duration_ns),
    };
    (workers, domains.into_iter().map(domain).collect())
}
