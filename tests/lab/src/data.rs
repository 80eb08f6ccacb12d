//! The zones and rules that both proxies read. They are the same on every run.

use std::fmt::Write;
use std::io;
use std::path::Path;

pub const ZONES: u64 = 2000;
const RULES: u64 = 12_000;

pub fn write(dir: &Path) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(13);
    let (mut zones, mut rules) = (String::new(), String::new());
    for id in 0..ZONES {
        let _ = writeln!(zones, "zone{id}.example {id} {}", random.u64(..RULES));
    }
    for id in 0..RULES {
        let action = ["block", "challenge", "log"][random.usize(..3)];
        let field = random.usize(..3);
        let needle = format!("{}{}", ["item", "lab/", "zone"][field], random.u64(..4096) >> random.u64(..12));
        let _ = writeln!(
            rules,
            "{action}-rule-{id} {field} {needle} {} {}",
            random.u64(1..10),
            random.u64(..RULES)
        );
    }
    std::fs::write(dir.join("zones.txt"), zones)?;
    std::fs::write(dir.join("rules.txt"), rules)
}
