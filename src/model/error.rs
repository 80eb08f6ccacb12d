//! What errors need in common.

use std::fmt;

pub const IDLE_PROXY: &str = "the target is idle: it finished no request; send it traffic while recording";

pub const UNREADABLE_ROUTES: &str = "the requests have no path where the proxy's profile says, so its offsets are wrong for this build; correct them in a copy of the profile, and pass that as --proxy";

/// This host or these privileges can't do what was asked. Any other error is bad usage or input.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsupported {}

/// The second half of an error about a name: the nearest one, or else what there is to choose from.
pub fn did_you_mean<S: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = S>) -> String {
    let mut known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    known.sort();
    known.dedup();
    let distance = |name: &&String| strsim::damerau_levenshtein(&typed.to_lowercase(), &name.to_lowercase());
    match known.iter().min_by_key(distance) {
        None => "there are none".into(),
        Some(near) if distance(&near) <= (typed.len() / 3).max(1) => format!("did you mean `{near}`?"),
        _ => format!("choose from: {}", known.join(", ")),
    }
}
