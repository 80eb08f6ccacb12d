//! Writes the metrics that come from the miss curve (a request's misses against the size of the cache): the
//! working set, and a request's projected cost on each generation (model of server).

use super::exposition::Exposition;
use crate::analysis::{Basis, Sensitivity, answers};
use crate::model::Estimate;

fn write_estimate(out: &mut Exposition, labels: &[(&str, &str)], estimate: Option<Estimate>) {
    let Some(Estimate { value, low, high }) = estimate else { return };
    for (end, number) in [("value", value), ("low", low), ("high", high)] {
        out.sample(&[labels, &[("estimate", end)]].concat(), number);
    }
}

/// An inconclusive curve has no series but the one that says so.
pub fn write(out: &mut Exposition, found: &Sensitivity) {
    let is_conclusive = found.reason.is_none();
    out.family("miss_curve_conclusive", "Whether the latest recordings are enough for a miss curve.")
        .sample(&[], f64::from(is_conclusive));
    if !is_conclusive {
        return;
    }
    out.family("working_set_bytes", "The data that a thread reuses, with the ends of its 95% interval.");
    write_estimate(out, &[], found.working_set_bytes);
    out.family(
        "shared_working_set_bytes",
        "The part of the working set of which several threads reuse one copy.",
    );
    write_estimate(out, &[], found.shared_bytes);
    let projected = || answers(&found.generations).filter(|cost| cost.basis == Basis::Projected);
    out.family(
        "projected_cost_ratio",
        "A request's modelled CPU time on the generation `onto`, over that on this host.",
    );
    projected().for_each(|cost| write_estimate(out, &[("onto", &cost.name)], cost.cost_ratio));
    out.family("projected_request_misses", "A request's modelled cache misses on the generation `onto`.");
    projected().for_each(|cost| write_estimate(out, &[("onto", &cost.name)], cost.misses_per_request));
}
