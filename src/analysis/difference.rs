//! Puts two profiles on one scale, so that more traffic does not read as more cost.

use super::profile::{Filter, Profile};
use super::statistics::ratio;
use crate::model::Recording;

/// What to multiply the baseline's weights by, and what they are then equal in.
pub struct Scale {
    pub factor: f64,
    pub per: &'static str,
}

/// The requests and the nanoseconds that a filter covers. Requests are scaled up from the time that was probed.
fn extent(recordings: &[&Recording], filter: &Filter) -> (Option<f64>, Option<f64>) {
    let (mut requests, mut probed_ns, mut all_ns, mut idle_ns) = (0.0, 0.0, 0.0, 0.0);
    // Where only measured requests give their samples a route, a route's samples stand for those alone.
    let only_measured =
        filter.route.is_some() && recordings.iter().all(|recording| recording.meta.routes_need_probes);
    for recording in recordings {
        for window in &recording.windows {
            let end_ns =
                window.start_ns.saturating_add(window.duration_ns).min(filter.to_ns.unwrap_or(u64::MAX));
            let inside_ns = end_ns.saturating_sub(window.start_ns.max(filter.from_ns)) as f64;
            let share = ratio(inside_ns, window.duration_ns as f64).unwrap_or(0.0);
            let wanted = |route: u32| {
                filter.route.as_ref().is_none_or(|name| *name == recording.routes[route as usize])
            };
            requests += window
                .routes
                .iter()
                .filter(|route| wanted(*route.0))
                .map(|route| share * if only_measured { route.1.requests as f64 } else { route.1.counted() })
                .sum::<f64>();
            probed_ns += share * window.probed_ns as f64;
            all_ns += inside_ns;
            idle_ns += share * window.idle_ns as f64;
        }
    }
    (
        if only_measured { Some(requests) } else { ratio(requests * (all_ns - idle_ns), probed_ns) }
            .filter(|&requests| requests > 0.0),
        Some(all_ns).filter(|&ns| ns > 0.0),
    )
}

impl Scale {
    /// By requests where both sides have them, or else by time, or else to equal totals.
    pub fn new(base: (&[&Recording], &Profile), new: (&[&Recording], &Profile), filter: &Filter) -> Scale {
        let ((base_requests, base_ns), (new_requests, new_ns)) =
            (extent(base.0, filter), extent(new.0, filter));
        let (factor, per) = match (new_requests.zip(base_requests), new_ns.zip(base_ns)) {
            (Some((new, base)), _) => (new / base, "per request"),
            (_, Some((new, base))) => (new / base, "per second"),
            _ => (ratio(new.1.weight(), base.1.weight()).unwrap_or(1.0), "as a share of the whole"),
        };
        Scale { factor, per }
    }
}
