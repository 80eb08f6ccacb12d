//! Holds the errors that several modules report, and suggests corrections for mistyped names.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;

/// The message for a recording in which no request finished.
pub const IDLE_PROXY: &str = "the target is idle: it finished no request; send it traffic while recording";

/// The message for a recording in which most requests' paths could not be read from the proxy's memory.
pub const UNREADABLE_ROUTES: &str = "the requests have no path where the proxy's profile says, so its offsets are wrong for this build; correct them in a copy of the profile, and pass that as --proxy";

/// The error for something that this host, or the user's privileges, can't do. Any other error means bad
/// usage or bad input.
///
/// A recording stores the error as one string, which is read back as a `cause` with no separate `fix`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Unsupported {
    pub cause: String,
    pub fix: Option<String>,
}

impl Unsupported {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Unsupported {
        Unsupported { cause: cause.into(), fix: Some(fix.into()) }
    }

    /// Makes an error with no fix, for a cause that the user can do nothing about.
    pub fn because(cause: impl Into<String>) -> Unsupported {
        Unsupported { cause: cause.into(), fix: None }
    }

    /// Puts what failed, such as "can't sample CPU time", before the cause.
    pub fn within(self, failure: &str) -> Unsupported {
        Unsupported { cause: format!("{failure}: {}", self.cause), ..self }
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}

impl From<Unsupported> for String {
    fn from(why: Unsupported) -> String {
        why.to_string()
    }
}

impl From<String> for Unsupported {
    fn from(text: String) -> Unsupported {
        Unsupported::because(text)
    }
}

impl std::error::Error for Unsupported {}

/// Returns "did you mean `name`?" if a known name is near enough to the typed one to suggest a typo: within
/// one edit for every three bytes typed.
pub fn suggestion<S: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = S>) -> Option<String> {
    let distance = |name: &str| strsim::damerau_levenshtein(&typed.to_lowercase(), &name.to_lowercase());
    let (distance, nearest) =
        known.into_iter().map(|name| (distance(name.as_ref()), name.as_ref().to_owned())).min()?;
    (distance <= (typed.len() / 3).max(1)).then(|| format!("did you mean `{nearest}`?"))
}

/// The advice that ends an error about an unknown name: the nearest known name, or else a list of them all.
pub fn did_you_mean<S: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = S>) -> String {
    let known: BTreeSet<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    match suggestion(typed, &known) {
        Some(question) => question,
        None if known.is_empty() => "there are none".into(),
        None => format!("choose from: {}", Vec::from_iter(known).join(", ")),
    }
}
