//! Reads a power meter's log, and gives each recording the power that its host drew meanwhile.

use super::columns::{Heading, metric_names};
use super::numbers::{WrittenNumber, decimal_mark};
use super::sheet::Sheet;
use super::{cells, read_text};
use crate::model::{Gauge, OutsideFigure, Recording};
use anyhow::{Context, Result, ensure};
use chrono::{DateTime, NaiveDateTime};
use std::fs::File;
use std::path::Path;

struct Reading {
    unix_seconds: f64,
    /// The host in lower case, or `None` in a log that is of one host.
    host: Option<String>,
    watts: f64,
}

pub struct PowerLog {
    file: String,
    readings: Vec<Reading>,
    /// Whether some times have no zone, and so were taken for UTC.
    pub assumes_utc: bool,
}

/// Parses a Unix time in seconds or milliseconds, or an ISO 8601 time. Sets `assumes_utc` if it has no zone.
fn parse_time(text: &str, assumes_utc: &mut bool) -> Option<f64> {
    if let Ok(number) = text.parse::<f64>() {
        return Some(if number < 1e11 { number } else { number / 1e3 });
    }
    let time = DateTime::parse_from_rfc3339(text).ok().map(|time| time.to_utc()).or_else(|| {
        *assumes_utc = true;
        text.replacen(' ', "T", 1).parse::<NaiveDateTime>().ok().map(|time| time.and_utc())
    })?;
    Some(time.timestamp_millis() as f64 / 1e3)
}

impl PowerLog {
    pub fn read(path: &Path) -> Result<PowerLog> {
        let log = || PowerLog::parse(&read_text(File::open(path)?)?, &path.to_string_lossy());
        log().with_context(|| format!("can't read {}", path.display()))
    }

    pub(super) fn parse(text: &str, file: &str) -> Result<PowerLog> {
        let Sheet { delimiter, header, rows } = Sheet::parse(text)?;
        let headings: Vec<_> = header.iter().map(|cell| Heading::parse(cell)).collect();
        let names = metric_names(&headings);
        let column =
            |known: &[&str]| known.iter().find_map(|wanted| names.iter().position(|name| name == wanted));
        let (time, power) = column(&OutsideFigure::TIME_LABELS)
            .zip(column(&[Gauge::Watts.name()]))
            .context("it needs the columns `time` and `watts`, and `host` if it is of several")?;
        let numbers: Vec<_> = rows.iter().map(|row| WrittenNumber::split(&row.cells[power])).collect();
        let mark = decimal_mark(numbers.iter().flatten(), delimiter);
        let mut log = PowerLog { file: file.into(), readings: Vec::new(), assumes_utc: false };
        for (row, number) in rows.iter().zip(&numbers).filter(|(row, _)| !cells::is_absent(&row.cells[power]))
        {
            let mut reading = || {
                let unit = Some(headings[power].unit()).filter(|unit| !unit.is_empty()).unwrap_or("w");
                let amount = number.as_ref().map(|number| number.amount(mark, unit)).transpose()?;
                let watts = amount.and_then(|amount| amount.in_unit("w")).filter(|&watts| watts > 0.0);
                anyhow::Ok(Reading {
                    unix_seconds: parse_time(&row.cells[time], &mut log.assumes_utc).with_context(|| {
                        format!("`{}` is not a time; write it like 2026-12-01T10:00:00Z", row.cells[time])
                    })?,
                    host: column(&["host"]).map(|host| row.cells[host].to_lowercase()),
                    watts: watts
                        .with_context(|| format!("`{}` is not a power in watts", row.cells[power]))?,
                })
            };
            log.readings.push(reading().with_context(|| format!("line {}", row.line))?);
        }
        Ok(log)
    }

    /// Replaces each recording's power with the mean of its host's readings while it was made.
    pub fn apply_to(&self, recordings: &mut [&mut Recording]) -> Result<()> {
        let is_of_one_host =
            recordings.windows(2).all(|pair| pair[0].meta.host.name == pair[1].meta.host.name);
        ensure!(
            is_of_one_host || self.readings.iter().all(|reading| reading.host.is_some()),
            "the recordings are of several hosts; give {} a `host` column",
            self.file
        );
        for recording in recordings.iter_mut().filter(|recording| !recording.windows.is_empty()) {
            let host = recording.meta.host.name.to_lowercase();
            let start = recording.meta.started_unix_ns as f64 / 1e9;
            let span = start..=start + recording.total(|window| window.duration_ns) / 1e9;
            let is_inside = |reading: &&Reading| {
                span.contains(&reading.unix_seconds) && reading.host.as_ref().is_none_or(|name| *name == host)
            };
            let watts: Vec<f64> =
                self.readings.iter().filter(is_inside).map(|reading| reading.watts).collect();
            ensure!(
                !watts.is_empty(),
                "{} has no reading of {host} during {}, which starts at {}; check the meter's clock and time zone",
                self.file,
                recording.file,
                DateTime::from_timestamp(start as i64, 0).unwrap_or_default()
            );
            let mean = watts.iter().sum::<f64>() / watts.len() as f64;
            recording.windows.iter_mut().for_each(|window| window.conditions.watts = Some(mean));
        }
        Ok(())
    }
}
