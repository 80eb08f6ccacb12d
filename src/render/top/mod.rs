//! Builds the content of `cachelens top`, the live view, for `screen` to draw or `plain` to print.
//!
//! To keep within its overhead budget, cachelens attaches the request probes only for short bursts. A request
//! has outlasted its burst if it was still in flight when the probes were detached, so only a lower bound on
//! its latency is known.

mod screen;

pub use screen::draw;

use super::report::cpu::{bottleneck_label, culprit_table, percentages, split_parts, work_name};
use super::report::latency::{diagnosis, slow_table, worker_table};
use super::report::waits::describe_stalls;
use super::words::{ABSENT, elide, or_absent};
use super::{Table, printable};
use crate::analysis::{Live, Outlasted, RouteCost, Work};
use crate::cost::Ratios;
use crate::model::Event;
use crate::model::units::{count, figure, nanoseconds, percent};

/// The tabs of the live view. A domain is a set of CPUs that share an L3.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Page {
    #[default]
    Routes,
    Workers,
    Domains,
}

/// The orders in which routes can be listed.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Sort {
    #[default]
    P99,
    Rate,
    Cpu,
    Misses,
    Name,
}

/// The state of the live view that the user controls.
#[derive(Default)]
pub struct Choices {
    pub page: Page,
    pub sort: Sort,
    pub filter: String,
    /// Whether keys are going into the filter.
    pub is_typing: bool,
    /// The selected route. It is kept by name, so that the selection follows it when the order changes.
    pub route: Option<String>,
    /// The rows scrolled past, on the pages of workers and of domains.
    pub scroll: usize,
    pub paused: bool,
    /// A message that replaces the key help in the footer until the next key.
    pub message: Option<String>,
    pub colour: bool,
}

/// One route's line. A route whose requests have all outlasted their bursts has no cost yet.
pub struct Row<'l> {
    pub name: &'l str,
    cost: Option<&'l RouteCost>,
    outlasted: Option<&'l Outlasted>,
}

impl Row<'_> {
    fn rate(&self) -> Option<f64> {
        self.cost
            .map(|cost| cost.request_rate)
            .or(self.outlasted.and_then(|outlasted| outlasted.request_rate))
    }

    /// The mean time that the outlasted requests had taken, if they make the measured p99 too low: they
    /// number over 1% of the measured requests and took longer than that p99, or no request was measured.
    fn p99_lower_bound_ns(&self) -> Option<f64> {
        let hides_p99 = |outlasted: &&Outlasted| {
            self.cost.is_none_or(|cost| {
                100 * outlasted.requests > cost.requests && outlasted.wall_ns > cost.latency().p99
            })
        };
        self.outlasted.filter(hides_p99).map(|outlasted| outlasted.wall_ns)
    }

    fn cells(&self) -> [String; 8] {
        let not_running = self
            .outlasted
            .filter(|outlasted| 2.0 * outlasted.cpu_ns < outlasted.wall_ns)
            .map(|_| "not running");
        [
            self.name.into(),
            or_absent(self.rate(), count),
            or_absent(self.cost.map(RouteCost::net_cpu_ns), nanoseconds),
            or_absent(self.cost.and_then(|cost| cost.net(Event::CYCLES)), count),
            or_absent(self.cost.and_then(|cost| cost.net(Event::L3_MISSES)), count),
            or_absent(self.cost.map(|cost| cost.latency().p50), nanoseconds),
            self.p99_lower_bound_ns()
                .map_or(or_absent(self.cost.map(|cost| cost.latency().p99), nanoseconds), |ns| {
                    format!(">{}", nanoseconds(ns))
                }),
            self.cost
                .and_then(|cost| cost.bottleneck)
                .map(bottleneck_label)
                .or(not_running)
                .unwrap_or(ABSENT)
                .into(),
        ]
    }

    fn diagnosis(&self, live: &Live) -> Option<String> {
        let outlasted_note = self.outlasted.zip(self.p99_lower_bound_ns()).map(|(outlasted, ns)| {
            let (cpu, wall) = (nanoseconds(outlasted.cpu_ns), nanoseconds(ns));
            format!("{} requests for {} outlasted a burst, having run for {cpu} of {wall}. A larger budget waits longer.", outlasted.requests, self.name)
        });
        let timed_note = || {
            let cost = self.cost?;
            let long_queue = cost.queue_ns.filter(|&ns| ns > cost.wall_ns.mean);
            let queue_note =
                long_queue.map(|ns| format!(" It first queues in its socket for {}.", nanoseconds(ns)));
            Some(diagnosis(cost, live.breakdown.culprits_of(self.name))? + &queue_note.unwrap_or_default())
        };
        outlasted_note.or_else(timed_note).map(|text| printable(&text))
    }
}

impl Choices {
    fn matches_filter(&self, text: &str) -> bool {
        text.to_lowercase().contains(&self.filter.to_lowercase())
    }

    /// Returns the routes that match the filter, in the chosen order.
    pub fn routes<'l>(&self, live: &'l Live) -> Vec<Row<'l>> {
        let outlasted_for = |name: &str| live.outlasted.iter().find(|outlasted| outlasted.route == name);
        let mut rows: Vec<_> = live
            .routes
            .iter()
            .map(|cost| Row { name: &cost.route, cost: Some(cost), outlasted: outlasted_for(&cost.route) })
            .collect();
        let only_outlasted = live
            .outlasted
            .iter()
            .filter(|outlasted| live.routes.iter().all(|cost| cost.route != outlasted.route));
        rows.extend(only_outlasted.map(|outlasted| Row {
            name: &outlasted.route,
            cost: None,
            outlasted: Some(outlasted),
        }));
        rows.retain(|row| self.matches_filter(row.name));
        let key = |row: &Row| match self.sort {
            Sort::P99 => row.p99_lower_bound_ns().or(row.cost.map(|cost| cost.latency().p99)),
            Sort::Rate => row.rate(),
            Sort::Cpu => row.cost.map(RouteCost::net_cpu_ns),
            Sort::Misses => row.cost.and_then(|cost| cost.net(Event::L3_MISSES)),
            Sort::Name => None,
        };
        rows.sort_by(|a, b| key(b).unwrap_or(0.0).total_cmp(&key(a).unwrap_or(0.0)).then(a.name.cmp(b.name)));
        rows
    }

    /// Returns the index in `rows` of the route that is explained below the table: the user's pick, or else
    /// the first. When the rows are sorted by p99, the default is instead the route that is slowest without
    /// its time in the socket's queue, because a quick route that queues behind a slow one has a high p99
    /// too.
    pub fn selected(&self, rows: &[Row]) -> usize {
        let picked = rows.iter().position(|row| Some(row.name) == self.route.as_deref());
        let own_p99_ns = |&index: &usize| {
            let row = &rows[index];
            row.p99_lower_bound_ns().or(row.cost.map(|cost| cost.wall_ns.p99)).unwrap_or(0.0) as u64
        };
        let slowest = (0..rows.len()).rev().max_by_key(own_p99_ns).filter(|_| self.sort == Sort::P99);
        picked.or(slowest).unwrap_or(0)
    }

    fn table(&self, live: &Live) -> Table {
        match self.page {
            Page::Routes => {
                // The ratios come last, since a narrow terminal drops its last columns.
                let ratios = Ratios::measured_in(live.routes.iter().map(|cost| &cost.ratios));
                let mut table = Table::new(&["route"], &["per s", "CPU", "cycles", "misses", "p50", "p99"])
                    .and(&["mostly"])
                    .and(&ratios.iter().map(|metric| metric.heading).collect::<Vec<_>>());
                for row in self.routes(live) {
                    let ratio_cells =
                        ratios.iter().map(|metric| row.cost.and_then(|cost| cost.ratios.format(metric)));
                    table.push(
                        row.cells().into_iter().chain(ratio_cells.map(|cell| cell.unwrap_or(ABSENT.into()))),
                    );
                }
                table
            }
            Page::Workers => {
                let text = |worker: &&crate::analysis::Worker| {
                    format!("{} {} {}", worker.name.as_deref().unwrap_or(""), worker.pid, worker.tid)
                };
                worker_table(live.workers.iter().filter(|worker| self.matches_filter(&text(worker))))
            }
            Page::Domains => domain_table(live),
        }
    }
}

fn domain_table(live: &Live) -> Table {
    let mut table =
        Table::new(&["L3 domain"], &["workers", "CPUs", "measured", "CPU each", "no CPU", "miss rate"]);
    for domain in &live.domains {
        let work = &domain.work;
        let l3 = live.l3.iter().find(|l3| l3.domain == domain.domain);
        table.push([
            domain.domain.to_string(),
            domain.workers.to_string(),
            or_absent(work.cpus, figure),
            work.requests.to_string(),
            or_absent(work.cpu_ns, nanoseconds),
            or_absent(work.runnable_share, percent),
            or_absent(l3.and_then(|l3| l3.miss_rate), percent),
        ]);
    }
    table
}

/// The hot functions and the slowest requests of a route, or the functions of the whole target.
fn details(live: &Live, row: Option<&Row>) -> [Table; 2] {
    const MAX_FUNCTIONS: usize = 8;
    let culprits = row.map_or(&live.breakdown.culprits[..], |row| live.breakdown.culprits_of(row.name));
    let slow = live.slowest.iter().filter(|slow| row.is_some_and(|row| row.name == slow.route));
    [culprit_table(culprits, MAX_FUNCTIONS), slow_table(slow.take(3), false)]
}

fn heading(live: &Live) -> String {
    let budget =
        live.meta.budget.map_or("no budget".into(), |budget| format!("of {}%", figure(100.0 * budget.share)));
    let cost = live.overhead.map_or(ABSENT.into(), |share| format!("{:.2}%", 100.0 * share));
    printable(&format!(
        "{}: {} CPUs over {:.0} s, {} probed, cost {cost} {budget}",
        live.meta.program,
        or_absent(live.target_cpus, |cpus| format!("{cpus:.2}")),
        live.duration_ns / 1e9,
        percent(live.measured_share),
    ))
}

/// The parts of the CPU time on one line, largest first. Returns `None` where nothing divides it.
fn cpu_parts(live: &Live) -> Option<String> {
    /// These limits keep the usual line within 80 columns.
    const MAX_ROUTES: usize = 2;
    const MAX_NAME_WIDTH: usize = 20;
    let parts = &live.breakdown.parts;
    let (shown, others) = split_parts(parts, MAX_ROUTES);
    let mut named: Vec<_> = shown.iter().map(|part| (work_name(&part.work), part.share)).collect();
    named.extend((!others.is_empty()).then(|| ("other routes", others.iter().map(|part| part.share).sum())));
    let shares = percentages(&Vec::from_iter(named.iter().map(|(_, share)| *share)));
    let describe =
        |((name, _), share): (&(&str, _), _)| format!("{} {share}", elide(&printable(name), MAX_NAME_WIDTH));
    let line = format!("CPU: {}", Vec::from_iter(named.iter().zip(shares).map(describe)).join(", "));
    parts.iter().any(|part| part.work != Work::Rest).then_some(line)
}

fn warning(live: &Live) -> Option<String> {
    let doubt = live.discrepancy.as_ref().map(|why| format!("These figures are unreliable: {why}."));
    doubt.or(live.stalls.as_ref().map(|stalls| printable(&describe_stalls(stalls))))
}

/// Formats one refresh as plain text, for output that is not a terminal.
pub fn plain(live: &Live, choices: &Choices) -> String {
    let (rows, table) = (choices.routes(live), choices.table(live));
    let mut text = heading(live) + "\n";
    text.extend(cpu_parts(live).map(|line| line + "\n"));
    text.extend(warning(live).map(|line| line + "\n"));
    if !table.is_empty() {
        text += &table.to_string();
    }
    if choices.page == Page::Routes {
        let explained = rows.get(choices.selected(&rows));
        text.extend(explained.and_then(|row| row.diagnosis(live)).map(|line| format!("  {line}\n")));
        text.extend(details(live, explained).iter().filter(|table| !table.is_empty()).map(Table::to_string));
    }
    text + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_that_others_queue_behind_is_explained() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1-nginx.clens");
        let recording = crate::store::read_all(&[fixture.into()]).unwrap().remove(0);
        let mut live = Live::of(&recording, &crate::profiles::Profiles::load(None).unwrap());
        let [mut quick, mut slow] = [live.routes[0].clone(), live.routes[0].clone()];
        (slow.route, slow.wall_ns.p99) = ("/slow".into(), 3e9);
        (quick.route, quick.queue_ns, quick.client_ns) = ("/quick".into(), Some(4e9), Some(quick.wall_ns));
        quick.client_ns.as_mut().unwrap().p99 = 6e9;
        live.routes = vec![slow, quick];

        let mut choices = Choices::default();
        let rows = choices.routes(&live);
        assert_eq!([rows[0].name, rows[choices.selected(&rows)].name], ["/quick", "/slow"]);
        choices.route = Some("/quick".into());
        assert_eq!(choices.selected(&rows), 0);
    }
}
