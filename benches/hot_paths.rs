//! Decoding, merging, symbolising and rendering, under criterion.

fn main() -> anyhow::Result<()> {
    cachelens::bench::hot_paths(&tempfile::tempdir()?.path().join("a.clens"))
}
