//! Helpers for the unit tests.

use proptest::test_runner::{Config, RngSeed};
use std::path::Path;

/// Property tests that take the same quick course on every run.
pub fn seeded() -> Config {
    Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Writes each text to its path under `root`, as a stand-in for `/sys` or `/proc`.
pub fn write_tree<P: AsRef<Path>, T: AsRef<str>>(root: &Path, files: impl IntoIterator<Item = (P, T)>) {
    for (path, text) in files {
        let path = root.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{}\n", text.as_ref())).unwrap();
    }
}

/// From the standard normal distribution.
pub fn normal(random: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}
