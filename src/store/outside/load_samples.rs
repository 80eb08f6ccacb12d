//! Sums up the CSV files in which k6 and vegeta list every request of a run. Such a file can be large, so it
//! is read as a stream.

use super::load_test::LoadTest;
use anyhow::{Context, Result, ensure};
use csv::ByteRecord;
use std::io::Read;

/// The percentiles that both tools report.
const PERCENTILES: [usize; 4] = [50, 90, 95, 99];

#[derive(Clone, Copy)]
pub enum Format {
    /// The output of `k6 run --out csv`. Each row has a metric's name, a Unix time and a value.
    K6,
    /// The output of `vegeta encode --to csv`, which has no header. Each row has a Unix time in nanoseconds,
    /// a status, and a latency in nanoseconds.
    Vegeta,
}

/// The requests of one run.
#[derive(Default)]
struct Requests {
    latencies_ms: Vec<f32>,
    failed: f64,
    /// The earliest and the latest time of a request, as the file gives them.
    times: Option<(f64, f64)>,
}

impl Requests {
    fn add(&mut self, time: f64, latency_ms: f64) {
        self.latencies_ms.push(latency_ms as f32);
        self.times = Some(self.times.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
    }
}

fn number(row: &ByteRecord, column: usize) -> Option<f64> {
    std::str::from_utf8(row.get(column)?).ok()?.parse().ok().filter(|number: &f64| number.is_finite())
}

impl Format {
    /// Recognises a file by its first bytes.
    pub fn of(start: &[u8]) -> Option<Format> {
        let digits = |field: &[u8]| field.iter().all(u8::is_ascii_digit).then_some(field.len());
        let lengths: Vec<_> = start.split(|&byte| byte == b',').take(3).map(digits).collect();
        match lengths[..] {
            _ if start.starts_with(b"metric_name,timestamp,metric_value") => Some(Format::K6),
            [Some(19), Some(1..=3), Some(_)] => Some(Format::Vegeta),
            _ => None,
        }
    }

    fn add_row(self, row: &ByteRecord, to: &mut Requests) -> Option<()> {
        match (self, row.get(0)?) {
            (Format::K6, b"http_req_duration") => to.add(number(row, 1)?, number(row, 2)?),
            (Format::K6, b"http_req_failed") => to.failed += number(row, 2)?,
            (Format::K6, _) => {}
            (Format::Vegeta, _) => {
                to.add(number(row, 0)?, number(row, 2)? / 1e6);
                to.failed += f64::from(!(200.0..400.0).contains(&number(row, 1)?));
            }
        }
        Some(())
    }

    pub fn read(self, input: impl Read) -> Result<LoadTest> {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(input);
        let (mut row, mut requests) = (ByteRecord::new(), Requests::default());
        while reader.read_byte_record(&mut row)? {
            self.add_row(&row, &mut requests).with_context(|| {
                let line = row.position().map_or(0, |position| position.line());
                format!("line {line} lacks a number; give the file as the tool wrote it, with Unix times")
            })?;
        }
        let Requests { mut latencies_ms, failed, times } = requests;
        let (first, last) = times.context("it lists no HTTP request")?;
        let count = latencies_ms.len();
        // A Unix time has ten digits in seconds, and three more for each finer unit.
        let ticks_a_second = 1e3f64.powf(((first.log10() - 9.0) / 3.0).floor().max(0.0));
        // The run lasted longer than `last - first`. A second is added where times are in whole seconds, and
        // otherwise the mean gap between requests.
        let extra = if ticks_a_second == 1.0 { 1.0 } else { (last - first) / (count as f64 - 1.0) };
        let seconds = (last - first + extra) / ticks_a_second;
        ensure!(seconds > 0.0, "its requests all have one time, so they give no rate; run it for longer");

        let mut run = LoadTest {
            throughput: (count as f64 - failed).max(0.0) / seconds,
            error_share: (failed / count as f64).clamp(0.0, 1.0),
            ..LoadTest::default()
        };
        latencies_ms.sort_by(f32::total_cmp);
        run.add_latency("mean", latencies_ms.iter().copied().map(f64::from).sum::<f64>() / count as f64);
        run.add_latency("max", latencies_ms[count - 1].into());
        for rank in PERCENTILES {
            run.add_latency(&rank.to_string(), latencies_ms[(rank * count).div_ceil(100) - 1].into());
        }
        Ok(run)
    }
}
