//! Divides the profiled program's work by thread, and by L3 domain (a set of CPUs that share an L3 cache).

use super::statistics::ratio;
use crate::model::{Pid, Recording, Tid};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The work done by one thread, or in one L3 domain.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Work {
    /// The mean number of CPUs that were kept busy, estimated from the CPU-time samples.
    pub cpus: Option<f64>,
    /// The number of requests that were measured.
    pub requests: u64,
    /// The mean CPU time of a request, without the probes' share.
    pub cpu_ns: Option<f64>,
    /// The share of the running and runnable time that was spent waiting for a CPU.
    pub runnable_share: Option<f64>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Worker {
    pub pid: Pid,
    pub tid: Tid,
    pub name: Option<String>,
    /// The ids of the L3 domains that the thread ran in.
    pub domains: BTreeSet<u32>,
    #[serde(flatten)]
    pub work: Work,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Domain {
    pub domain: u32,
    /// The number of threads that ran in this L3 domain.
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
struct ThreadInDomain {
    pid: Pid,
    tid: Tid,
    domain: Option<u32>,
}

type SumsByThreadInDomain<'r> = BTreeMap<ThreadInDomain, Sums<'r>>;

/// Adds up the requests, scheduler times and samples of each thread in each L3 domain.
fn add_up(recording: &Recording) -> SumsByThreadInDomain<'_> {
    let mut all_sums = SumsByThreadInDomain::new();
    for worker in recording.windows.iter().flat_map(|window| &window.workers) {
        let sums = all_sums
            .entry(ThreadInDomain { pid: worker.pid, tid: worker.tid, domain: worker.domain })
            .or_default();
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
        let sums = all_sums.entry(ThreadInDomain { pid: sample.pid, tid: sample.tid, domain }).or_default();
        sums.sampled_ns += sample.period as f64;
        sums.name = Some(&recording.threads[sample.thread as usize]);
    }
    all_sums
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
    let all_sums = add_up(recording);
    let duration_ns = recording.total(|window| window.duration_ns);
    let mut threads = BTreeMap::<_, (BTreeSet<u32>, Vec<&Sums>)>::new();
    let mut domains = BTreeMap::<u32, Vec<&Sums>>::new();
    for (&ThreadInDomain { pid, tid, domain }, sums) in &all_sums {
        let (thread_domains, thread_sums) = threads.entry((pid, tid)).or_default();
        thread_sums.push(sums);
        if let Some(domain) = domain {
            thread_domains.insert(domain);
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
