//! Defines the result of one of the doctor's checks.

use crate::model::Unsupported;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Ok,
    Degraded,
    Unavailable,
}

/// The result of checking one thing that cachelens needs from the host.
#[derive(Serialize, JsonSchema)]
pub struct Check {
    pub name: String,
    pub status: State,
    /// What the check found or, if the feature is degraded or unavailable, the reason.
    pub detail: String,
    /// What the user can do about a degraded or unavailable feature.
    pub fix: Option<String>,
}

impl Check {
    pub(super) fn ok(name: &str, detail: impl Into<String>) -> Check {
        Check { name: name.into(), status: State::Ok, detail: detail.into(), fix: None }
    }

    pub(super) fn degraded(name: &str, why: Unsupported) -> Check {
        Check { name: name.into(), status: State::Degraded, detail: why.cause, fix: why.fix }
    }

    pub(super) fn unavailable(name: &str, why: Unsupported) -> Check {
        Check { status: State::Unavailable, ..Check::degraded(name, why) }
    }

    pub(super) fn from_result(name: &str, result: Result<(), Unsupported>, ok_detail: &str) -> Check {
        result.map_or_else(|why| Check::unavailable(name, why), |()| Check::ok(name, ok_detail))
    }
}
