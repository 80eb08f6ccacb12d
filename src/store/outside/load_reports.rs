//! Reads the summaries that load generators write at the end of a run: wrk's and wrk2's text, vegeta's report
//! as text or JSON, and k6's summary as JSON. A file may hold several, one after another.

use super::load_test::LoadTest;
use crate::model::Amount;
use crate::model::units::ratio;
use anyhow::{Context, Result};
use serde_json::Value;

/// Returns `None` for text that is from none of these tools.
pub fn parse(text: &str) -> Result<Option<Vec<LoadTest>>> {
    let is_wrk = |line: &str| line.starts_with("Running ") && line.contains(" test @ ");
    let is_vegeta = |line: &str| line.starts_with("Requests") && line.contains("[total, rate");
    let runs: Result<Vec<_>> = if text.trim_start().starts_with('{') {
        let values = serde_json::Deserializer::from_str(text).into_iter();
        values.map(|value| from_json(&value.context("it is not whole JSON; copy it again")?)).collect()
    } else if text.lines().any(is_wrk) {
        each_report(text, is_wrk, from_wrk)
    } else {
        each_report(text, is_vegeta, from_vegeta_text)
    };
    Ok(Some(runs?).filter(|runs| !runs.is_empty()))
}

/// Splits the text before each line that starts a report, and reads each part.
fn each_report(
    text: &str,
    is_first_line: fn(&str) -> bool,
    read: fn(&[&str]) -> Option<LoadTest>,
) -> Result<Vec<LoadTest>> {
    let lines: Vec<&str> = text.lines().map(str::trim).collect();
    let starts: Vec<usize> = (0..lines.len()).filter(|&index| is_first_line(lines[index])).collect();
    let ends = starts.iter().copied().skip(1).chain([lines.len()]);
    let report = |(&start, end): (&usize, usize)| {
        read(&lines[start..end])
            .with_context(|| format!("the run at line {} did not finish; repeat it", start + 1))
    };
    starts.iter().zip(ends).map(report).collect()
}

fn milliseconds(text: &str) -> Option<f64> {
    Amount::parse(text)?.in_unit("ms")
}

fn from_wrk(lines: &[&str]) -> Option<LoadTest> {
    let mut run = LoadTest::default();
    let (mut responses, mut rate) = (None, None);
    let (mut bad_statuses, mut socket_errors) = (0.0, 0.0);
    let number = |word: &str| word.trim_end_matches(',').parse::<f64>().ok();
    for line in lines {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Latency", mean, _, max, _] if milliseconds(mean).is_some() => {
                run.add_latency("mean", milliseconds(mean)?);
                run.add_latency("max", milliseconds(max)?);
            }
            [rank, latency] if rank.ends_with('%') => run.add_latency(rank, milliseconds(latency)?),
            [count, "requests", "in", ..] => responses = number(count),
            ["Socket", "errors:", ref counts @ ..] => {
                socket_errors = counts.iter().filter_map(|word| number(word)).sum()
            }
            ["Non-2xx", .., count] => bad_statuses = number(count)?,
            ["Requests/sec:", value] => rate = number(value),
            _ => {}
        }
    }
    let responses = responses?;
    run.throughput = rate? * ratio(responses - bad_statuses, responses).unwrap_or(0.0);
    run.error_share = ratio(bad_statuses + socket_errors, responses + socket_errors).unwrap_or(1.0);
    Some(run)
}

/// Each line is like `Latencies  [min, mean, 50]  1ms, 3ms, 2ms`.
fn from_vegeta_text(lines: &[&str]) -> Option<LoadTest> {
    let fields = |title: &str| {
        let line = lines.iter().find_map(|line| line.strip_prefix(title)?.trim_start().strip_prefix('['))?;
        let (names, values) = line.split_once(']')?;
        Some(names.split(',').map(str::trim).zip(values.split(',').map(str::trim)))
    };
    let field = |title, wanted| Amount::parse(fields(title)?.find(|(name, _)| *name == wanted)?.1);
    let mut run = LoadTest {
        throughput: field("Requests", "throughput")?.value,
        error_share: 1.0 - field("Success", "ratio")?.in_unit(Amount::SHARE)?,
        ..LoadTest::default()
    };
    for (statistic, latency) in fields("Latencies")? {
        // Go writes a minute or more as `1m2.5s`.
        let parts = latency.split_once('m').filter(|(_, rest)| rest.len() > 1);
        let (minutes, rest) = parts.unwrap_or(("0", latency));
        run.add_latency(statistic, 60e3 * minutes.parse::<f64>().ok()? + milliseconds(rest)?);
    }
    Some(run)
}

fn from_json(report: &Value) -> Result<LoadTest> {
    from_vegeta_json(report).or_else(|| from_k6_json(report)).context(
        "it is JSON, but no summary of a run; make one with `vegeta report -type=json` or `k6 run --summary-export`",
    )
}

fn add_json_latencies(run: &mut LoadTest, statistics: &Value, milliseconds_in_unit: f64) -> Option<()> {
    let numbers = statistics.as_object()?.iter().filter_map(|(name, value)| Some((name, value.as_f64()?)));
    numbers.for_each(|(statistic, latency)| run.add_latency(statistic, milliseconds_in_unit * latency));
    Some(())
}

fn from_vegeta_json(report: &Value) -> Option<LoadTest> {
    let (throughput, success) = (report["throughput"].as_f64()?, report["success"].as_f64()?);
    let mut run = LoadTest { throughput, error_share: 1.0 - success, ..LoadTest::default() };
    add_json_latencies(&mut run, &report["latencies"], 1e-6).map(|()| run)
}

fn from_k6_json(report: &Value) -> Option<LoadTest> {
    // `handleSummary` puts a metric's figures under `values`, and `--summary-export` does not.
    let metric =
        |name: &str| report["metrics"].get(name).map(|metric| metric.get("values").unwrap_or(metric));
    let failed = metric("http_req_failed")?;
    let error_share = failed.get("rate").or(failed.get("value"))?.as_f64()?;
    let throughput = metric("http_reqs")?["rate"].as_f64()? * (1.0 - error_share);
    let mut run = LoadTest { throughput, error_share, ..LoadTest::default() };
    add_json_latencies(&mut run, metric("http_req_duration")?, 1.0).map(|()| run)
}
