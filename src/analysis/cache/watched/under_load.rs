//! Projects each generation's cost, latency and throughput as its utilisation rises.
//!
//! A worker that is busy for less of the time still has its share of the cache, since the others slow down
//! alike. So its misses stay the same. But misses use memory bandwidth, and the bandwidth in use makes each
//! miss dearer. Every figure is computed in each Monte Carlo *draw* of the model, and a *level* is an index
//! into `LEVELS`, the utilisations that are projected.

use super::domain::Fill;
use super::miss_cost::MAX_MISS_TIME_SHARE;
use super::model::Draw;
use super::scope::Scope;
use crate::analysis::cache::projection::{GenerationCost, answer_sharing};
use crate::analysis::load::{Capacity, LEVELS, LoadPoint, RelativeLoad, Traffic};
use crate::analysis::statistics::bisect;
use crate::model::{Estimate, LINE_BYTES};
use crate::profiles::{Generation, MemorySystem, Profiles, Sharing};

/// The bytes that a miss moves: its line, and for about one miss in three a dirty line that is written back.
/// That share is a judgement, whose error is in `BANDWIDTH_BIAS`.
const BYTES_FOR_A_MISS: f64 = 1.3 * LINE_BYTES as f64;
/// The largest factor by which saturated memory is taken to raise a request's cost. It bounds the bisection.
const MAX_STRETCH: f64 = 1e3;
/// The largest factor, chosen by judgement, by which the recorded host's own load is taken to have slowed its
/// misses. That host's bandwidth in use is modelled too, and could come out at more than the host sustains,
/// where an infinite slowdown would make every miss seem free.
const MAX_RECORDED_SLOWDOWN: f64 = 3.0;

/// One generation, with its cache in each draw.
struct Host<'h> {
    all: &'h Scope<'h>,
    generation: &'h Generation,
    fills: &'h [Fill],
    memory: Option<MemorySystem>,
    /// The recorded host's memory, if it is of a known generation.
    recorded_memory: Option<&'h MemorySystem>,
}

fn gb_per_s(draw: &Draw, miss_rate: f64, busy_cpus: f64) -> f64 {
    miss_rate * busy_cpus * BYTES_FOR_A_MISS * draw.bandwidth_bias()
}

impl Host<'_> {
    /// The bandwidth in use, where a request costs this much.
    fn gb_per_s(&self, draw: &Draw, utilisation: f64, cost_ratio: f64) -> f64 {
        let busy_cpus = utilisation * f64::from(self.generation.threads.value);
        gb_per_s(draw, self.fills[draw.index].miss_rate / cost_ratio, busy_cpus)
    }

    /// A request's cost ratio at this utilisation, found as a fixed point: the cost sets the bandwidth in
    /// use, which sets the time that misses take, which sets the cost.
    fn cost_ratio(&self, draw: &Draw, utilisation: f64) -> f64 {
        let fill = &self.fills[draw.index];
        let idle = draw.cost_ratio(fill);
        let missing = (fill.miss_rate * draw.miss_ns).min(MAX_MISS_TIME_SHARE * idle);
        let rest = (idle - missing) / self.generation.speed.unwrap_or(1.0);
        let Some(memory) = &self.memory else { return rest + missing };
        let recorded_gb_per_s = gb_per_s(draw, draw.host_miss_rate, self.all.evidence.busy_cpus);
        let recorded_slowdown = self.recorded_memory.map_or(1.0, |memory| memory.slowdown(recorded_gb_per_s));
        let missing = missing / recorded_slowdown.min(MAX_RECORDED_SLOWDOWN);
        bisect(rest + missing..MAX_STRETCH * (rest + missing), |cost| {
            cost >= rest + missing * memory.slowdown(self.gb_per_s(draw, utilisation, cost))
        })
    }

    fn costs(&self, level: usize) -> Vec<f64> {
        self.all.model.all().map(|draw| self.cost_ratio(draw, LEVELS[level])).collect()
    }

    fn point(&self, level: usize, base: Option<&Host>, traffic: &Traffic) -> LoadPoint {
        let (model, costs) = (self.all.model, self.costs(level));
        let used_share = |memory: &MemorySystem| {
            model.mean(|draw| self.gb_per_s(draw, LEVELS[level], costs[draw.index])).value
                / memory.sustained_gb_per_s
        };
        LoadPoint {
            bandwidth_share: self.memory.as_ref().map(used_share),
            over_predecessor: base.map(|base| self.relative_to(base, level, &costs, traffic)),
            ..traffic.point(level, model.mean(|draw| costs[draw.index]), Some(self.generation.threads.value))
        }
    }

    fn relative_to(&self, base: &Host, level: usize, costs: &[f64], traffic: &Traffic) -> RelativeLoad {
        let (base_costs, cache) =
            (base.costs(level), self.generation.compare_cache(base.generation, Sharing::Measured));
        let over_base = self.all.relative(|draw| costs[draw.index], |draw| base_costs[draw.index], cache);
        let base_cost = self.all.model.mean(|draw| base_costs[draw.index]).value;
        let [own, base] = [self.generation, base.generation];
        let requests_per_second =
            over_base.dividing(f64::from(own.threads.value) / f64::from(base.threads.value));
        let per_watt =
            |(watts, base_watts)| -> Estimate { requests_per_second.map(|ratio| ratio * base_watts / watts) };
        RelativeLoad {
            p50: traffic.relative_latency(level, 0.5, base_cost, over_base),
            p99: traffic.relative_latency(level, 0.99, base_cost, over_base),
            requests_per_second,
            requests_per_watt: own.watts().zip(base.watts()).map(per_watt),
        }
    }
}

/// Adds the figures under load to the row of `costs` that is reported for each generation. `recorded` is the
/// recorded host's generation.
pub fn add_to(
    costs: &mut [GenerationCost],
    all: &Scope,
    traffic: &Traffic,
    recorded: Option<&Generation>,
    profiles: &Profiles,
) {
    let recorded_memory = recorded.and_then(Generation::memory);
    let host = |name: &str| {
        let generation = profiles.generation(name).ok()?;
        let (memory, recorded_memory) = (generation.memory(), recorded_memory.as_ref());
        Some(Host { all, generation, fills: all.fills_on(generation)?, memory, recorded_memory })
    };
    let (sharing, limit_ns) =
        (answer_sharing(costs), profiles.latency_limit_ns.unwrap_or_else(|| traffic.p99_when_busy_ns()));
    for cost in costs.iter_mut().filter(|cost| cost.sharing == sharing) {
        let Some(own) = host(&cost.name) else { continue };
        let base = cost.over_predecessor.as_ref().and_then(|over| host(&over.name));
        cost.load = (0..LEVELS.len()).map(|level| own.point(level, base.as_ref(), traffic)).collect();
        cost.capacity = Capacity::of(&cost.load, limit_ns, own.generation.watts());
    }
}
