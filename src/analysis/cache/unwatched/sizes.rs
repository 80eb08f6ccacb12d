//! Bounds the footprint, the data that a number of requests touch, with two measures that some recordings
//! hold.
//!
//! A *survey* timed reads of sampled lines after an eviction, to count those that were back in cache. A *page
//! count* gives the pages referenced since their accessed bits were cleared. Capture does not record either,
//! and the constants here are fixed so that a file that has them always gives the same report.

use super::calibration::LINE_BYTES;
use crate::analysis::cache::curve::Bracket;
use crate::analysis::statistics::{mean_and_standard_error, median};
use crate::model::{Footprint, Observation};

const PAGE_BYTES: f64 = 4096.0;
/// The fewest surveys whose mean and standard error are used. Two would give almost no idea of the error.
const MIN_SURVEYS: usize = 3;
/// Raises the upper bound from a survey, which misses lines that were fetched and then lost again.
const SURVEY_UNDERCOUNT: f64 = 1.15;
/// Divides the lower bound from a survey, which also counts prefetched lines that were never used. An
/// adjacent-line prefetcher can double the count.
const SURVEY_OVERCOUNT: f64 = 2.0;
/// Raises the upper bound from timing, which has been seen to give sizes too small by this factor even for
/// data that no prefetcher can follow.
const TIMING_UNDERCOUNT: f64 = 1.25;
/// Raises the upper bound on the kernel's data, whose size comes only from timing and so leaves out
/// prefetched lines. The factor is a judgement.
const KERNEL_UNDERCOUNT: f64 = 2.0;
/// The lower bound is at most this share of the estimate, since the two can come from different measures and
/// could otherwise meet or cross. The value is a judgement.
const MAX_LOWER_BOUND_SHARE: f64 = 0.9;

/// The footprint after a number of requests, averaged over repeated surveys or page counts.
#[derive(Clone, Copy)]
struct MeanFootprint {
    requests: f64,
    bytes: f64,
    /// The standard error of `bytes`.
    error: f64,
}

pub struct Footprints {
    surveyed: Vec<MeanFootprint>,
    pages: Vec<MeanFootprint>,
    /// The kernel's share of the time after an eviction. Neither measure sees the kernel's data.
    kernel_share: Option<f64>,
}

fn nth_of_each<'s>(series: &[&'s [Footprint]], index: usize) -> Vec<&'s Footprint> {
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
            let points = Some(nth_of_each(&surveys, index))
                .filter(|points| points.len() >= MIN_SURVEYS.max(surveys.len() / 2))?;
            let (bytes, error) = mean_and_standard_error(points.iter().map(|point| point.bytes as f64))?;
            Some(MeanFootprint {
                requests: mean_and_standard_error(points.iter().map(|point| point.requests.into()))?.0,
                bytes,
                error,
            })
        };
        let counted = |index| {
            let points = nth_of_each(&pages, index);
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

    /// Whether there are page counts, which bound a size from above. Timing alone does not.
    pub fn is_bounded(&self) -> bool {
        !self.pages.is_empty()
    }

    /// The bytes of the first page count that covers this many requests, or else of the last count.
    pub fn pages_at(&self, requests: f64) -> Option<f64> {
        self.pages
            .iter()
            .find(|count| count.requests >= requests)
            .or(self.pages.last())
            .map(|count| count.bytes)
    }

    /// The surveyed footprint after this many requests, interpolated in the logarithm of the requests.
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

    /// Estimates and bounds the footprint of this many requests. `fetched` is the bytes that timing or a fill
    /// counter gives, and `least` is the lower bound from the same source.
    pub fn bracket(&self, requests: f64, fetched: f64, least: f64) -> Bracket<f64> {
        let Some(pages) = self.pages_at(requests) else {
            return Bracket { least, likeliest: fetched, most: TIMING_UNDERCOUNT * fetched };
        };
        let kernel = self.kernel_share.unwrap_or(0.0) * fetched;
        let survey = self.survey_at(requests);
        let kernel_most = self.kernel_share.map_or(fetched, |_| KERNEL_UNDERCOUNT * kernel);
        let likeliest =
            survey.map_or(fetched, |survey| fetched.max(survey.bytes + kernel)).min(pages + kernel);
        let user_most =
            survey.map_or(pages, |survey| pages.min(SURVEY_UNDERCOUNT * (survey.bytes + 2.0 * survey.error)));
        let most = (user_most + kernel_most).max((TIMING_UNDERCOUNT * fetched).min(pages + kernel_most));
        let least =
            survey.map_or(least, |survey| least.max((survey.bytes - 2.0 * survey.error) / SURVEY_OVERCOUNT));
        Bracket { least: least.min(MAX_LOWER_BOUND_SHARE * likeliest), likeliest, most: most.max(likeliest) }
    }

    /// A lower bound on the lines that each request misses with nothing evicted. Returns `None` if all the
    /// touched pages fit in the cache.
    pub fn steady_misses(
        &self,
        recovered_requests: f64,
        refetched_lines: f64,
        cache_bytes: f64,
    ) -> Option<f64> {
        let all_pages = self.pages.last().filter(|count| count.bytes > cache_bytes)?.bytes / PAGE_BYTES;
        let growth = |series: &[MeanFootprint], is_late: &dyn Fn(&MeanFootprint) -> bool| {
            let pairs =
                series.windows(2).filter(|pair| is_late(&pair[0]) && pair[1].requests > pair[0].requests);
            let slope = |pair: &[MeanFootprint]| {
                (pair[1].bytes - pair[0].bytes - 2.0 * pair[0].error.hypot(pair[1].error))
                    / (pair[1].requests - pair[0].requests)
            };
            pairs.map(slope).fold(0.0, f64::max)
        };
        // Lines that still arrive once cost has recovered were arriving before the eviction too.
        let by_survey =
            growth(&self.surveyed, &|reading| reading.requests >= recovered_requests) / LINE_BYTES;
        // Each new page is at least one new line. Lines that cost no extra time after the eviction were not
        // in cache before it.
        let by_pages = growth(&self.pages, &|count| count.bytes > cache_bytes) / PAGE_BYTES;
        Some(by_survey.max(by_pages * (1.0 - refetched_lines / all_pages)))
    }
}
