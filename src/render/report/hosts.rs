//! Chooses and names the hosts that a report's tables and charts show.

use crate::analysis::{GenerationCost, answers};
use std::cmp::Reverse;

/// Returns one projection for each host that `--what-if` describes, and then for each of the `count`
/// generations (models of server) with the most threads, which are taken to be the newest.
pub fn newest(generations: &[GenerationCost], count: usize) -> Vec<&GenerationCost> {
    let mut hosts = Vec::from_iter(answers(generations));
    hosts.sort_by_key(|host| Reverse((host.is_what_if, host.threads)));
    hosts.truncate(count + hosts.iter().filter(|host| host.is_what_if).count());
    hosts
}

/// The title of a host, with a star if its cache size is unconfirmed.
pub fn marked_title(cost: &GenerationCost) -> String {
    format!("{}{}", cost.title, if cost.unconfirmed { " *" } else { "" })
}
