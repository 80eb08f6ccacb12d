//! Labels and colours the boxes of a differential flamegraph. A box is judged with all that it calls, so a
//! function that is dear only through its callees stands out too.

use super::{Folded, Name, Weights};
use inferno::flamegraph::color::Color;
use std::collections::{HashMap, HashSet};

const NEW: Color = Color { r: 225, g: 110, b: 255 };

/// How one box changed.
pub struct Change {
    /// The words that follow the function's name.
    pub suffix: String,
    pub colour: Color,
}

pub struct Difference<'f> {
    /// The weights of each box, by the path from the root to it.
    boxes: HashMap<&'f [Name], Weights>,
    names_in_baseline: HashSet<&'f Name>,
}

impl<'f> Difference<'f> {
    pub fn of(stacks: &'f Folded) -> Difference<'f> {
        let mut boxes = HashMap::<_, Weights>::new();
        for (stack, weights) in stacks {
            for depth in 1..=stack.len() {
                boxes.entry(&stack[..depth]).or_default().add(*weights);
            }
        }
        let in_baseline = stacks.iter().filter(|(_, weights)| weights.before > 0.0);
        Difference { boxes, names_in_baseline: in_baseline.flat_map(|(stack, _)| stack).collect() }
    }

    /// The change of the box at the end of this path. Its colour deepens as its ratio to the baseline moves
    /// away from 1.
    pub fn change(&self, path: &[Name]) -> Change {
        let Weights { before, after } = self.boxes[path];
        if path.last().is_some_and(|name| !self.names_in_baseline.contains(name)) {
            return Change { suffix: " [new]".into(), colour: NEW };
        }
        // The colour follows from the rounded figure, because boxes with the same text share a colour. Adding
        // 0.0 turns -0 into 0.
        let percent = (100.0 * (after as f64 / before - 1.0)).round() + 0.0;
        let ratio = 1.0 + percent / 100.0;
        let paleness = (90.0 + 150.0 * ratio.min(1.0 / ratio)) as u8;
        Change {
            suffix: if before > 0.0 { format!(" [{percent:+}%]") } else { " [new here]".into() },
            colour: Color {
                r: if ratio < 1.0 { paleness } else { 245 },
                g: paleness,
                b: if ratio > 1.0 { paleness } else { 245 },
            },
        }
    }
}
