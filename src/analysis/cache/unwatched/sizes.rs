//! How much data a number of requests touch, by each measure that an older recording has, and what they allow together.
//!
//! Nothing records these measures now. Their biases stay as they were, so that such a recording keeps its values.

use super::calibration::LINE_BYTES;
use crate::analysis::cache::curve::Bracket;
use crate::analysis::statistics::{mean_and_error, median};
use crate::model::{Footprint, Observation};

const PAGE_BYTES: f64 = 4096.0;
const FEWEST_SURVEYS: usize = 3;
/// A survey misses lines that were fetched and have already been lost again.
const SURVEY_BIAS: f64 = 1.15;
/// It also counts lines that were prefetched and never used, such as each line's neighbour.
const SURVEY_WASTE: f64 = 2.0;
/// Time has been seen to give sizes this much too small, even for data that no prefetcher can follow.
const TIME_BIAS: f64 = 1.25;
/// The kernel's data is known only from time, which misses what is prefetched.
const KERNEL_BIAS: f64 = 2.0;

/// The mean of one point in each series.
#[derive(Clone, Copy)]
struct MeanFootprint {
    requests: f64,
    bytes: f64,
    error: f64,
}

pub struct Footprints {
    surveyed: Vec<MeanFootprint>,
    pages: Vec<MeanFootprint>,
    /// The kernel's share of the time after an eviction. Neither measure sees the kernel's data.
    kernel_share: Option<f64>,
}

fn nth<'s>(series: &[&'s [Footprint]], index: usize) -> Vec<&'s Footprint> {
    series.iter().filter_map(|points| points.get(index)).collect()
}

impl Footprints {
    pub fn of(observations: &[&Observation], kernel_share: Option<f64>) -> Footprints {
        let (mut surveys, mut pages) = (Vec::new(), Vec::new());
        for observation in observations {
            match observation {
                Observation::Survey(points) => surveys.push(&points[..]),
                Observation::Pages { counts, .. } => pages.push(&counts[..]),
                _ => {}
            }
        }
        let surveyed = |index| {
            let points = Some(nth(&surveys, index))
                .filter(|points| points.len() >= FEWEST_SURVEYS.max(surveys.len() / 2))?;
            let (bytes, error) = mean_and_error(points.iter().map(|point| point.bytes as f64))?;
            Some(MeanFootprint {
                requests: mean_and_error(points.iter().map(|point| point.requests.into()))?.0,
                bytes,
                error,
            })
        };
        let counted = |index| {
            let points = nth(&pages, index);
            let requests = median(points.iter().map(|point| point.requests.into()))?;
            Some(MeanFootprint {
                requests,
                bytes: median(points.iter().map(|point| point.bytes as f64))?,
                error: 0.0,
            })
        };
        Footprints {
            surveyed: (0..).map_while(surveyed).collect(),
            pages: (0..).map_while(counted).collect(),
            kernel_share,
        }
    }

    /// Whether anything but time limits a size from above.
    pub fn is_bounded(&self) -> bool {
        !self.pages.is_empty()
    }

    /// The first count of pages that covers this many requests, or else the last.
    pub fn pages_at(&self, requests: f64) -> Option<f64> {
        self.pages
            .iter()
            .find(|count| count.requests >= requests)
            .or(self.pages.last())
            .map(|count| count.bytes)
    }

    /// Footprints grow about as a power of the requests, so this interpolates on that scale.
    fn survey_at(&self, requests: f64) -> Option<MeanFootprint> {
        let next = self.surveyed.iter().position(|reading| reading.requests > requests)?;
        let before = self.surveyed[next.saturating_sub(1)];
        let after = self.surveyed[next];
        let log = |requests: f64| (requests + 0.5).ln();
        let part = if next == 0 {
            0.0
        } else {
            (log(requests) - log(before.requests)) / (log(after.requests) - log(before.requests))
        };
        let between = |a: f64, b: f64| a + (b - a) * part;
        Some(MeanFootprint {
            requests,
            bytes: between(before.bytes, after.bytes),
            error: between(before.error, after.error),
        })
    }

    pub fn surveyed_at(&self, requests: f64) -> Option<f64> {
        self.survey_at(requests).map(|reading| reading.bytes)
    }

    /// `fetched` is what time or a counter gives, and `least` is the least that it can mean.
    pub fn bracket(&self, requests: f64, fetched: f64, least: f64) -> Bracket<f64> {
        let Some(pages) = self.pages_at(requests) else {
            return Bracket { least, likeliest: fetched, most: TIME_BIAS * fetched };
        };
        let kernel = self.kernel_share.unwrap_or(0.0) * fetched;
        let survey = self.survey_at(requests);
        let kernel_most = self.kernel_share.map_or(fetched, |_| KERNEL_BIAS * kernel);
        let likeliest =
            survey.map_or(fetched, |survey| fetched.max(survey.bytes + kernel)).min(pages + kernel);
        let own_most =
            survey.map_or(pages, |survey| pages.min(SURVEY_BIAS * (survey.bytes + 2.0 * survey.error)));
        let most = (own_most + kernel_most).max((TIME_BIAS * fetched).min(pages + kernel_most));
        let least =
            survey.map_or(least, |survey| least.max((survey.bytes - 2.0 * survey.error) / SURVEY_WASTE));
        Bracket { least: least.min(0.9 * likeliest), likeliest, most: most.max(likeliest) }
    }

    /// The lines that each request fetches even with nothing evicted, at least. None if all it touches fits in the cache.
    pub fn steady_misses(
        &self,
        recovered_requests: f64,
        refetched_lines: f64,
        cache_bytes: f64,
    ) -> Option<f64> {
        let all_pages = self.pages.last().filter(|count| count.bytes > cache_bytes)?.bytes / PAGE_BYTES;
        let growth = |series: &[MeanFootprint], late: &dyn Fn(&MeanFootprint) -> bool| {
            let pairs =
                series.windows(2).filter(|pair| late(&pair[0]) && pair[1].requests > pair[0].requests);
            let each = |pair: &[MeanFootprint]| {
                (pair[1].bytes - pair[0].bytes - 2.0 * pair[0].error.hypot(pair[1].error))
                    / (pair[1].requests - pair[0].requests)
            };
            pairs.map(each).fold(0.0, f64::max)
        };
        // Lines that still arrive once cost has recovered were arriving before the eviction too.
        let by_survey =
            growth(&self.surveyed, &|reading| reading.requests >= recovered_requests) / LINE_BYTES;
        // Each new page is at least one new line. Those that the eviction made no dearer were not in cache.
        let by_pages = growth(&self.pages, &|count| count.bytes > cache_bytes) / PAGE_BYTES;
        Some(by_survey.max(by_pages * (1.0 - refetched_lines / all_pages)))
    }
}
