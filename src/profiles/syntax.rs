//! TOML as people type it.

use crate::model::did_you_mean;
use crate::model::units::key;
use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;

/// The most keys that may be in another spelling. Each costs one more parse.
const MOST_RESPELLINGS: usize = 500;

/// A key or a keyword may be in any letter case, with `-` for `_`. Any other unknown one gets a suggestion.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (text, _, damaged) = encoding_rs::UTF_8.decode(bytes);
    if damaged {
        bail!("it is not UTF-8 text; save it as UTF-8");
    }
    let mut text = text.into_owned();
    for _ in 0..=MOST_RESPELLINGS.min((4 << 20) / text.len().max(1)) {
        let error = match toml::from_str(&text) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        // serde lists the unknown name and then the known ones, each in backquotes.
        let names: Vec<&str> = error.message().split('`').skip(1).step_by(2).collect();
        let is_unknown =
            ["unknown field", "unknown variant"].iter().any(|start| error.message().starts_with(start));
        let span = error.span().unwrap_or_default();
        let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        let ([typed, known @ ..], true) = (&names[..], is_unknown) else {
            bail!("line {line}: {}", error.message().trim_end());
        };
        let place = text.get(span.clone()).and_then(|part| part.find(typed)).map(|at| span.start + at);
        let (right, at) = (known.iter().find(|name| key(name) == key(typed)).zip(place))
            .ok_or_else(|| anyhow!("line {line}: unknown name `{typed}`; {}", did_you_mean(typed, known)))?;
        text.replace_range(at..at + typed.len(), right);
    }
    bail!("too many of its keys are in another letter case; write them in lower case")
}
