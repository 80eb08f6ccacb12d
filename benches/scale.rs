//! Prints, for `cargo xtask bench scale`, what a large host costs to record and to report.

use cachelens::bench::{replay, report};

fn main() -> anyhow::Result<()> {
    let dir = tempfile::tempdir()?;
    let (short, long) = (dir.path().join("short.clens"), dir.path().join("long.clens"));
    for _ in 0..3 {
        replay(2, &short)?;
        println!("cores {}", replay(20, &long)?);
        println!("growth {}", report(&long)? / report(&short)?);
    }
    Ok(())
}
