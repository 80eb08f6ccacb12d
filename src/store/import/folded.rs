//! Imports folded stacks, the input format of `flamegraph.pl`. Each line is a stack and its weight, such as
//! `root;caller;leaf 12`. The suffix `_[k]` marks a kernel frame.

use super::{Builder, lines};
use crate::model::{Frame, FrameKind, Sample};
use anyhow::{Context, Result};
use std::io::BufRead;

/// Splits a line into its stack and its weight.
fn parse(line: &str) -> Option<(&str, u64)> {
    let (stack, weight) = line.rsplit_once([' ', '\t'])?;
    let rounded_float = || {
        weight
            .parse::<f64>()
            .ok()
            .filter(|weight| (0.0..1e19).contains(weight))
            .map(|weight| weight.round() as u64)
    };
    Some((stack.trim_end(), weight.parse().ok().or_else(rounded_float)?))
}

pub fn read(input: impl BufRead, event: &str, builder: &mut Builder) -> Result<()> {
    let event = builder.event(event);
    for line in lines(input) {
        let (number, line) = line?;
        let is_comment = line.starts_with("# ") || line.starts_with('#') && parse(&line).is_none();
        if line.is_empty() || is_comment {
            continue;
        }
        let (stack, period) = parse(&line).with_context(|| {
            format!("line {number} is not like `main;work 12`; give perf.data, `perf script` text or folded stacks")
        })?;
        // The root takes the place of the thread's name, which is what most tools put there.
        let mut names = stack.split(';');
        let root = names.next().unwrap_or_default();
        let frame = |name: &str| {
            let (name, kind) =
                name.strip_suffix("_[k]").map_or((name, FrameKind::Native), |name| (name, FrameKind::Kernel));
            builder.frame(Frame { kind, name: Some(name.into()), module: String::new(), offset: None })
        };
        let frames = names.map(frame).collect();
        builder.add(root, frames, Sample { event, period, ..Sample::default() })?;
    }
    Ok(())
}
