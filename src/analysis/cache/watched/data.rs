//! Ranks the kinds of data, such as Lua tables, by the misses that each causes on one host generation, and
//! works out what halving each would save.
//!
//! Every figure is computed in each Monte Carlo *draw* of the model. A `Fill` is the state of a full cache in
//! one draw, as one worker sees it.

use super::domain::Fill;
use super::miss_curve::NEGLIGIBLE_RATE;
use super::model::Draw;
use super::parts::{Kind, Split};
use super::scope::Scope;
use crate::analysis::cache::Point;
use crate::analysis::statistics::ratio;
use crate::model::{DataKind, Estimate};
use crate::profiles::{Generation, Profiles};
use schemars::JsonSchema;
use serde::Serialize;

/// The least *loss* (a generation's cost less its predecessor's, as a share of the recorded cost) for which
/// the share that halving recovers is reported. The value is a judgement: a share of a tiny loss is mostly
/// noise.
const NOTABLE_LOSS: f64 = 0.02;

/// One kind of data, and what it costs on the target generation.
#[derive(Debug, Serialize, JsonSchema)]
pub struct DataCost {
    pub name: String,
    /// The part of one thread's working set that is of this kind.
    pub bytes: Estimate,
    /// The share of those bytes that several workers use. It is null where sharing was not measured.
    pub shared_share: Option<f64>,
    /// The mean share of each touched cache line that is in use. It is null for code.
    pub line_used: Option<f64>,
    /// The functions that touch it most, those with more first.
    pub functions: Vec<String>,
    /// The modelled misses of a request that are of this kind.
    pub misses_per_request: Option<Estimate>,
    /// Their share of all misses. It is null if the working set fits.
    pub miss_share: Option<Estimate>,
    pub if_halved: Halved,
}

/// What all requests would cost if one kind of data took half as many lines, and was used as often.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Halved {
    pub cost_ratio: Estimate,
    pub misses_per_request: Option<Estimate>,
    /// The share of the cost over the generation's predecessor that would go. It is null if there is hardly any.
    pub loss_recovered: Option<Estimate>,
}

/// The generation for which data is ranked.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Target {
    pub name: String,
    pub title: String,
    /// The size to which one thread's working set would have to shrink, all its parts alike, for it to fit. It is
    /// null if it does already.
    pub fits_at_bytes: Option<Estimate>,
}

/// The target generation's cache, and its predecessor's, in each draw.
struct Ranking<'r> {
    all: &'r Scope<'r>,
    generation: &'r Generation,
    fills: &'r [Fill],
    base_fills: Option<&'r [Fill]>,
}

impl Ranking<'_> {
    fn has_misses(&self) -> bool {
        self.all.model.mean(|draw| self.fills[draw.index].miss_rate).value > NEGLIGIBLE_RATE
    }

    fn fits_at_bytes(&self) -> Option<Estimate> {
        let size = |draw: &Draw| {
            let (fill, all_bytes) = (self.fills[draw.index], draw.working_set.bytes);
            let even_share = all_bytes - draw.shared_bytes * (1.0 - 1.0 / fill.workers);
            ratio(all_bytes * fill.even_bytes, even_share).map_or(0.0, |bytes| bytes.min(all_bytes))
        };
        self.has_misses().then(|| self.all.model.median(size))
    }

    fn halved(&self, part: impl Fn(&Draw) -> &Split) -> Option<Halved> {
        let (model, domain) = (self.all.model, self.generation.domain()?);
        let fill_if_halved = |draw: &Draw| {
            let change = part(draw).map(|whole| whole.stretched(0.5).plus(&whole.scaled(-1.0)));
            draw.workers_with(&draw.whole.plus(&change)).fill(&domain)
        };
        let halved: Vec<Fill> = model.all().map(fill_if_halved).collect();
        let saved = |draw: &Draw, fills: &[Fill]| {
            draw.cost_ratio(&self.fills[draw.index]) - draw.cost_ratio(&fills[draw.index])
        };
        let recovered = |base_fills| {
            let loss = Some(model.mean(|draw| saved(draw, base_fills)).value)
                .filter(|&loss| loss >= NOTABLE_LOSS)?;
            let share = |saved: f64, loss| ratio(saved, loss).map_or(1.0, |share| share.clamp(0.0, 1.0));
            let paired = model.mean(|draw| share(saved(draw, &halved), saved(draw, base_fills)));
            Some(Estimate::new(
                share(model.mean(|draw| saved(draw, &halved)).value, loss),
                paired.low,
                paired.high,
            ))
        };
        let Point { cost_ratio, misses_per_request, .. } = self.all.in_composed(&halved);
        Some(Halved { cost_ratio, misses_per_request, loss_recovered: self.base_fills.and_then(recovered) })
    }

    /// The figures of a kind of data, or with `None` of the code. `part` finds its footprint in a draw.
    fn cost_of(&self, kind: Option<&Kind>, part: impl Fn(&Draw) -> &Split) -> Option<DataCost> {
        let (model, data) = (self.all.model, kind.map_or(Some(&DataKind::Code), |kind| kind.data));
        let rate_in =
            |draw: &Draw| draw.workers_with(&draw.whole).miss_rate_of(part(draw), &self.fills[draw.index]);
        let rates: Vec<f64> = model.all().map(rate_in).collect();
        let (rate, all_rate) =
            (|draw: &Draw| rates[draw.index], |draw: &Draw| self.fills[draw.index].miss_rate);
        let shares = model.mean(|draw| ratio(rate(draw), all_rate(draw)).unwrap_or(0.0));
        let share = ratio(model.mean(rate).value, model.mean(all_rate).value).filter(|_| self.has_misses());
        let shared_share = |draw: &Draw| {
            let (part, ns) = (part(draw), draw.working_set.ns.max(draw.request_ns));
            ratio(part.shared.bytes_at(ns), part.bytes_at(ns)).unwrap_or(0.0)
        };
        Some(DataCost {
            name: data.map_or("other data".into(), DataKind::to_string),
            bytes: model
                .median(|draw| if kind.is_some() { draw.bytes_of(part(draw)) } else { draw.code_bytes }),
            shared_share: self.all.evidence.parts.knows_sharing().then(|| model.median(shared_share).value),
            line_used: kind.map(Kind::used_share),
            functions: kind.map(Kind::functions).unwrap_or_default(),
            misses_per_request: self.all.per_request(rate),
            miss_share: share.map(|share| Estimate::new(share, shares.low, shares.high)),
            if_halved: self.halved(&part)?,
        })
    }
}

/// The target generation, and each kind's cost on it. Kinds are ordered by their misses, most first, and then
/// by size. The list is empty if the recording identified no kind of data.
pub fn rank(all: &Scope, profiles: &Profiles) -> Option<(Target, Vec<DataCost>)> {
    let generation = profiles.densest_generation()?;
    let base = profiles.generations.iter().find(|base| generation.replaces(base));
    let ranking = Ranking {
        all,
        generation,
        fills: all.fills_on(generation)?,
        base_fills: base.and_then(|base| all.fills_on(base)),
    };
    let kinds = &all.evidence.parts.kinds;
    let mut costs = Vec::new();
    if kinds.iter().any(|kind| kind.data.is_some()) {
        let of_kind = |(index, kind): (usize, _)| ranking.cost_of(Some(kind), |draw| &draw.kinds[index]);
        costs.extend(kinds.iter().enumerate().filter_map(of_kind));
        costs.extend(ranking.cost_of(None, |draw| &draw.code));
    }
    let share = |cost: &DataCost| cost.miss_share.map_or(0.0, |share| share.value);
    costs.sort_by(|a, b| share(b).total_cmp(&share(a)).then(b.bytes.value.total_cmp(&a.bytes.value)));
    let (name, title) = (generation.name.clone(), generation.title.clone());
    let target = Target { name, title, fits_at_bytes: ranking.fits_at_bytes() };
    Some((target, costs))
}
