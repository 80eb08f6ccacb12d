//! Writes a comparison's verdicts as JUnit XML, with a test suite for each candidate and a test case for each
//! rule of the policy. An inconclusive rule is an error, so that no CI system shows it as passed.

use super::compare::{describe_default_baseline, describe_departures, describe_result, describe_rule};
use super::printable;
use crate::analysis::compare::{Candidate, Comparison, Ruling, Verdict};

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Passed,
    Failed,
    Error,
    Skipped,
}

fn outcomes(candidate: &Candidate) -> Vec<Outcome> {
    // If every rule is optional and none was measured, the candidate is inconclusive although no rule is. The
    // unmeasured rules then count as errors, or the suite would look like a pass.
    let is_unexplained = candidate.verdict == Some(Verdict::Inconclusive)
        && candidate.rules.iter().all(|ruling| ruling.verdict != Some(Verdict::Inconclusive));
    let outcome = |ruling: &Ruling| match ruling.verdict {
        Some(Verdict::Pass) => Outcome::Passed,
        Some(Verdict::Fail) => Outcome::Failed,
        None if !is_unexplained => Outcome::Skipped,
        None | Some(Verdict::Inconclusive) => Outcome::Error,
    };
    candidate.rules.iter().map(outcome).collect()
}

pub fn xml(comparison: &Comparison) -> String {
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
    for candidate in &comparison.candidates {
        let name = escape(&format!("{} against {}", candidate.name, comparison.baseline));
        let outcomes = outcomes(candidate);
        let count = |wanted| outcomes.iter().filter(|&&outcome| outcome == wanted).count();
        let (tests, [failures, errors, skipped]) =
            (outcomes.len(), [Outcome::Failed, Outcome::Error, Outcome::Skipped].map(count));
        xml += &format!(
            "  <testsuite name=\"{name}\" tests=\"{tests}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\">\n"
        );
        for (ruling, outcome) in candidate.rules.iter().zip(&outcomes) {
            let rule = escape(&describe_rule(ruling));
            let result = escape(&describe_result(ruling));
            let child_element = match outcome {
                Outcome::Passed => format!("<system-out>{result}</system-out>"),
                Outcome::Failed => format!("<failure message=\"{result}\"/>"),
                Outcome::Error => format!("<error type=\"inconclusive\" message=\"{result}\"/>"),
                Outcome::Skipped => format!("<skipped message=\"{result}\"/>"),
            };
            xml +=
                &format!("    <testcase classname=\"{name}\" name=\"{rule}\">{child_element}</testcase>\n");
        }
        let cautions = (describe_default_baseline(comparison).into_iter())
            .chain(describe_departures(candidate))
            .chain(candidate.warnings.iter().map(ToString::to_string));
        if let Some(lines) = cautions.map(|line| escape(&line)).reduce(|all, next| format!("{all}\n{next}")) {
            xml += &format!("    <system-err>{lines}</system-err>\n");
        }
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n"
}
