//! Holds what a load generator saw in one run, under the metric names that a comparison's limits use.

use crate::cost::metrics::{LATENCY_PREFIX, THROUGHPUT};
use crate::model::{Amount, OutsideFigure};

#[derive(Debug, Default)]
pub struct LoadTest {
    /// The requests a second that were answered without an error, as the tool defines one.
    pub throughput: f64,
    /// The share of the requests that failed or got an error status.
    pub error_share: f64,
    /// Each statistic of latency, such as `mean` or `p99`, with its value in milliseconds.
    pub latencies_ms: Vec<(String, f64)>,
}

impl LoadTest {
    /// Adds a statistic as the tools name it: `avg`, `med`, `99%`, `99.000%`, `99th` or `p(99)`. Only the
    /// first value of each is kept.
    pub fn add_latency(&mut self, statistic: &str, milliseconds: f64) {
        let rank = statistic.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>();
        let name = match (statistic, rank) {
            ("avg" | "mean", _) => "mean".into(),
            ("med", _) => "p50".into(),
            ("max", _) => "max".into(),
            (_, Ok(rank)) if rank < 100.0 => format!("p{rank}"),
            _ => return,
        };
        if self.latencies_ms.iter().all(|(known, _)| *known != name) {
            self.latencies_ms.push((name, milliseconds));
        }
    }

    pub fn into_figures(self, file: &str) -> Vec<OutsideFigure> {
        let latencies = self.latencies_ms.into_iter();
        let amounts = [
            (THROUGHPUT.into(), Amount::new(self.throughput, "/s")),
            ("errors".into(), Amount::new(100.0 * self.error_share, "%")),
        ];
        let latencies =
            latencies.map(|(name, ms)| (format!("{LATENCY_PREFIX}{name}"), Amount::new(ms, "ms")));
        let figure = |(metric, amount)| OutsideFigure {
            place: file.into(),
            metric,
            amount: Some(amount),
            ..OutsideFigure::default()
        };
        amounts.into_iter().chain(latencies).map(figure).collect()
    }
}
