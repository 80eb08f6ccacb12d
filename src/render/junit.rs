//! A policy's rulings as JUnit XML. An inconclusive rule is an error, so that no CI system shows it as passed.

use super::compare::{demand, evidence};
use super::printable;
use crate::analysis::compare::{Comparison, Ruling, Verdict};

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn xml(comparison: &Comparison) -> String {
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
    for candidate in &comparison.candidates {
        let count = |verdict| candidate.rules.iter().filter(|ruling| ruling.verdict == verdict).count();
        let name = escape(&format!("{} against {}", candidate.name, comparison.baseline));
        let case = |ruling: &Ruling| {
            let found = escape(&evidence(ruling));
            let inside = match ruling.verdict {
                Some(Verdict::Pass) => format!("<system-out>{found}</system-out>"),
                Some(Verdict::Fail) => format!("<failure message=\"{found}\"/>"),
                None if candidate.verdict != Some(Verdict::Inconclusive)
                    || count(Some(Verdict::Inconclusive)) > 0 =>
                {
                    format!("<skipped message=\"{found}\"/>")
                }
                _ => format!("<error type=\"inconclusive\" message=\"{found}\"/>"),
            };
            format!(
                "    <testcase classname=\"{name}\" name=\"{}\">{inside}</testcase>\n",
                escape(&demand(ruling))
            )
        };
        let cases: String = candidate.rules.iter().map(case).collect();
        let [tests, failures, errors, skipped] =
            ["<testcase", "<failure", "<error", "<skipped"].map(|tag| cases.matches(tag).count());
        xml += &format!(
            "  <testsuite name=\"{name}\" tests=\"{tests}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\">\n{cases}  </testsuite>\n"
        );
    }
    xml + "</testsuites>\n"
}
