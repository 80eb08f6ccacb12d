//! Holds measurements to their limits, and says how each fared.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::ops::RangeInclusive;

#[derive(Default)]
pub struct Verdicts {
    missed: Vec<String>,
}

impl Verdicts {
    /// Judges the median of `runs`.
    pub fn median(&mut self, name: &str, runs: &[f64], allowed: RangeInclusive<f64>) {
        let [low, median, high] = spread(runs);
        let limits = format!("{:.2} to {:.2}", allowed.start(), allowed.end());
        self.note(
            name,
            allowed.contains(&median),
            &format!("{median:.3} (runs {low:.3} to {high:.3}; allowed {limits})"),
        );
    }

    /// At least nine runs in ten must have a value, and have it within the limits.
    pub fn nine_in_ten(
        &mut self,
        name: &str,
        runs: impl IntoIterator<Item = Option<f64>>,
        allowed: RangeInclusive<f64>,
    ) {
        let runs: Vec<f64> = runs.into_iter().map(|run| run.unwrap_or(f64::NAN)).collect();
        let inside = runs.iter().filter(|run| allowed.contains(run)).count();
        let (low, high) =
            runs.iter().fold((f64::NAN, f64::NAN), |ends, &run| (ends.0.min(run), ends.1.max(run)));
        let limits = format!("{:.2} to {:.2}", allowed.start(), allowed.end());
        let detail = format!("{inside} of {} (runs {low:.2} to {high:.2}; allowed {limits})", runs.len());
        self.note(name, 10 * inside >= 9 * runs.len(), &detail);
    }

    /// The mean of up to a dozen runs with its 95% interval, all of which must lie under any limit.
    pub fn interval(&mut self, name: &str, runs: &[f64], limit: Option<f64>) {
        /// The 97.5% quantiles of Student's t distribution, for 1 to 11 degrees of freedom.
        const T: [f64; 11] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20];
        let (count, mean) = (runs.len() as f64, runs.iter().sum::<f64>() / runs.len() as f64);
        let error = (runs.iter().map(|run| (run - mean).powi(2)).sum::<f64>() / count / (count - 1.0)).sqrt();
        let (low, high) = (mean - T[runs.len() - 2] * error, mean + T[runs.len() - 2] * error);
        let allowed = limit.map_or(String::new(), |limit| format!("; allowed under {limit}"));
        self.note(
            name,
            limit.is_none_or(|limit| high < limit),
            &format!("{mean:.3} ({low:.3} to {high:.3}, {count} pairs{allowed})"),
        );
    }

    pub fn mostly(&mut self, name: &str, runs: impl IntoIterator<Item = bool>) {
        let runs: Vec<bool> = runs.into_iter().collect();
        let held = runs.iter().filter(|&&run| run).count();
        self.note(name, 10 * held >= 9 * runs.len(), &format!("{held} of {}", runs.len()));
    }

    pub fn count(&mut self, name: &str, count: usize, of: usize, allowed: RangeInclusive<usize>) {
        self.note(
            name,
            allowed.contains(&count),
            &format!("{count} of {of} (allowed {} to {})", allowed.start(), allowed.end()),
        );
    }

    fn note(&mut self, name: &str, passed: bool, detail: &str) {
        println!("{:4} {name}: {detail}", if passed { "ok" } else { "MISS" });
        if !passed {
            self.missed.push(name.into());
        }
    }

    pub fn conclude(self) -> Result<()> {
        ensure!(self.missed.is_empty(), "outside their limits: {}", self.missed.join("; "));
        Ok(())
    }
}

/// The least, the median and the most.
pub fn spread(runs: &[f64]) -> [f64; 3] {
    let mut sorted = runs.to_vec();
    sorted.sort_by(f64::total_cmp);
    [sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]]
}

pub fn number(value: &Value, pointer: &str) -> Result<f64> {
    value.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("no {pointer} in {value}"))
}
