//! Checks our function names and unwind rules, over whole binaries, against witnesses: independent
//! implementations, which are binutils' addr2line and gimli's evaluator. `cargo xtask validate binaries` runs
//! this test, and judges the lines that it prints.

mod names;
mod rules;

use super::{Binaries, debug_file};

/// Counts the cases in which we agree with a witness. The first few disagreements are printed.
#[derive(Default)]
struct Agreement {
    agreed: usize,
    cases: usize,
}

impl Agreement {
    fn note(&mut self, agrees: bool, describe: impl Fn() -> String) {
        self.cases += 1;
        self.agreed += usize::from(agrees);
        if !agrees && self.cases - self.agreed <= 10 {
            println!("differs: {}", describe());
        }
    }
}

#[test]
#[ignore = "takes minutes; run `cargo xtask validate binaries`"]
fn compare_whole_binaries() {
    let paths = std::env::var_os("BINARIES").expect("BINARIES lists the files, as PATH lists folders");
    for path in std::env::split_paths(&paths) {
        let binary = Binaries::default().open(&path, "").expect("it is an ELF file");
        debug_file::find(&binary, &[], "");
        for (what, found) in [("names", names::compare(&binary, &path)), ("rules", rules::compare(&binary))] {
            assert!(found.cases > 0, "{} has no {what}", path.display());
            println!("agreement {} {} {what} of {}", found.agreed, found.cases, path.display());
        }
    }
}
