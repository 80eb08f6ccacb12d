//! The project's tasks. This crate builds with a bare Rust toolchain, and each task installs what else it
//! needs.

mod bench;
mod builds;
mod checks;
mod demo;
mod dist;
mod integrations;
mod packages;
mod product;
mod shell;
mod test;
mod twins;
mod validate;
mod verdicts;
mod vm;

use std::process::ExitCode;

const USAGE: &str = "Usage: cargo xtask TASK

  demo               profile both lab proxies, and leave a report in target/demo
  dist               make a static binary and a .deb in target/dist
  lab                run the lab's proxies until Ctrl-C
  test [FILTER]      run the linters and the tests
  builds             make the other builds of the proxies that some tests need
  integrations [CHECK]…  try the product with other systems: servers, guest and installs
  bench [CHECK]…     measure overhead, speed and memory, beside perf and bpftrace
  vm [GUEST]… [-- FILTER]…  run the scenarios in QEMU, on 6.1, 6.12 and arm64
  validate [CHECK]…  check accuracy against planted answers and outside witnesses";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let done = match args[..] {
        ["bench", ref chosen @ ..] => checks::run("bench", bench::CHECKS, chosen),
        ["builds"] => builds::run(),
        ["demo"] => demo::run(),
        ["dist"] => dist::run().map(drop),
        ["integrations", ref chosen @ ..] => integrations::run(chosen),
        ["lab"] => demo::leave_lab_up(),
        ["test", ref filter @ ..] => test::run(filter),
        ["vm", ref words @ ..] => vm::run(words),
        ["validate", ref chosen @ ..] => checks::run("validate", validate::CHECKS, chosen),
        ["help" | "-h" | "--help"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    done.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
