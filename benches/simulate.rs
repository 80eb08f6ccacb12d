//! Writes a simulated fleet for `cargo xtask bench fleet`. Arguments: the hosts, a real recording, and a folder.

fn main() -> anyhow::Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [hosts, real, dir, ..] => {
            cachelens::bench::simulate_fleet(hosts.parse()?, real.as_ref(), dir.as_ref())
        }
        _ => Ok(()),
    }
}
