//! Provides helpers that the unit tests share.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use std::path::Path;

/// Configures proptest with a fixed seed, so that every run tries the same cases. The default of 128 cases
/// keeps the tests quick, and the environment variable `FUZZ_CASES` overrides it.
pub fn seeded() -> Config {
    let cases = std::env::var("FUZZ_CASES").ok().and_then(|cases| cases.parse().ok());
    Config {
        cases: cases.unwrap_or(128),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Writes each text to its path under `root`, as a stand-in for `/sys` or `/proc`.
pub fn write_tree<P: AsRef<Path>, T: AsRef<str>>(root: &Path, files: impl IntoIterator<Item = (P, T)>) {
    for (path, text) in files {
        let path = root.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{}\n", text.as_ref())).unwrap();
    }
}

/// Generates copies of `original` with a few bytes changed, removed, or copied from elsewhere in it.
pub fn mutated(original: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec((any::<Index>(), any::<Index>(), any::<u8>(), 0..8u8), 1..6).prop_map(
        move |edits| {
            let mut bytes = original.clone();
            for (at, from, byte, kind) in edits {
                let (at, from) = (at.index(bytes.len()), from.index(bytes.len()));
                let piece = bytes[from..bytes.len().min(from + usize::from(byte % 32))].to_vec();
                match kind {
                    0 => drop(bytes.splice(at..at, piece)),
                    1 if bytes.len() > 1 => drop(bytes.remove(at)),
                    2 => bytes[at] = [0, 0x7f, 0xff][usize::from(byte % 3)],
                    3 | 4 => bytes[at] = bytes[from],
                    _ => bytes[at] = byte,
                }
            }
            bytes
        },
    )
}

/// A recording of CPU samples, from stacks and their counts. A stack is its frames, root first and parted by
/// `;`. A frame is MODULE`NAME, where the module `k` is the kernel and `lua` is a Lua chunk.
pub fn sampled(stacks: &[(&str, usize)]) -> crate::model::Recording {
    use crate::model::{Event, EventUse, Frame, FrameKind, Interner, Recording, Sample, Stack, StackId};
    let mut recording = Recording { threads: vec!["worker".into()], ..Recording::default() };
    recording.meta.events = vec![Event::new(Event::CPU_TIME, EventUse::Sampled)];
    let mut frames = Interner::<Frame, crate::model::FrameId>::default();
    for (index, &(stack, count)) in (0..).zip(stacks) {
        let frame = |text: &str| {
            let (module, name) = text.split_once('`').unwrap();
            let kind = match module {
                "k" => FrameKind::Kernel,
                "lua" => FrameKind::Lua,
                _ => FrameKind::Native,
            };
            frames.intern(Frame::new(kind, (!name.is_empty()).then(|| name.into()), module))
        };
        recording.stacks.push(Stack::new(stack.split(';').map(frame), None));
        let sample = Sample { stack: StackId(index), period: 1_000_000, ..Sample::default() };
        recording.samples.extend(std::iter::repeat_n(sample, count));
    }
    recording.frames = frames.take_new();
    recording
}
