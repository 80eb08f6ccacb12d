//! Imports folded stacks, the input format of `flamegraph.pl`. Each line is a stack and its weight, such as
//! `root;caller;leaf 12`. The suffix `_[k]` marks a kernel frame.

use super::{Builder, lines};
use crate::model::{Frame, FrameKind, Sample};
use anyhow::{Context, Result, ensure};
use std::io::BufRead;

/// A recording's weights are whole numbers. Rounding may move at most this share of the total weight, which
/// is too little to see in a flamegraph.
const MAX_ROUNDING_SHARE: f64 = 0.005;

struct Line<'l> {
    stack: &'l str,
    weight: u64,
    /// How far rounding moved the weight.
    rounding: f64,
}

fn parse(line: &str) -> Option<Line<'_>> {
    let (stack, weight) = line.rsplit_once([' ', '\t'])?;
    let exact = weight.parse::<f64>().ok().filter(|weight| (0.0..2e19).contains(weight))?;
    let weight = weight.parse().unwrap_or(exact.round() as u64);
    Some(Line { stack: stack.trim_end(), weight, rounding: (exact - exact.round()).abs() })
}

pub fn read(input: impl BufRead, event: &str, builder: &mut Builder) -> Result<()> {
    let event = builder.event(event);
    let (mut total_weight, mut total_rounding) = (0.0, 0.0);
    let mut all_have_two_weights = None;
    for line in lines(input) {
        let (number, line) = line?;
        let is_comment = line.starts_with("# ") || line.starts_with('#') && parse(&line).is_none();
        if line.is_empty() || is_comment {
            continue;
        }
        let Line { stack, weight: period, rounding } = parse(&line).with_context(|| {
            format!("line {number} is not like `main;work 12`; give perf.data, `perf script` text or folded stacks")
        })?;
        total_weight += period as f64;
        total_rounding += rounding;
        *all_have_two_weights.get_or_insert(true) &= parse(stack).is_some();
        // The root takes the place of the thread's name, which is what most tools put there.
        let mut names = stack.split(';');
        let root = names.next().unwrap_or_default();
        let frame = |name: &str| {
            let (name, kind) =
                name.strip_suffix("_[k]").map_or((name, FrameKind::Native), |name| (name, FrameKind::Kernel));
            builder.frame(Frame::new(kind, Some(name.into()), ""))
        };
        let frames = names.map(frame).collect();
        builder.add(root, frames, Sample { event, period, ..Sample::default() })?;
    }
    ensure!(
        all_have_two_weights != Some(true),
        "each line has two weights, as a differential profile does; import each side's own file, and draw them \
         with `flamegraph --diff`"
    );
    ensure!(
        total_rounding <= MAX_ROUNDING_SHARE * total_weight,
        "its weights have fractions that rounding would distort; multiply them by 1000 or more"
    );
    Ok(())
}
