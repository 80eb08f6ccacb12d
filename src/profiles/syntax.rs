//! Parses TOML leniently: it accepts a byte-order mark and other spellings of keys, and suggests a correction
//! for an unknown key.

use crate::model::did_you_mean;
use crate::model::units::key;
use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;

/// The most keys whose spelling is corrected in one file. Each correction parses the file again, so the limit
/// bounds the time. A large file gets fewer, so that about 4 MiB is parsed in all.
const MAX_RESPELLINGS: usize = 500;

/// Parses a TOML file. A key or an enum's variant may be in any letter case, with `-` and `_` interchanged.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        bail!("it is not UTF-8 text; save it as UTF-8");
    }
    let mut text = text.into_owned();
    for _ in 0..=MAX_RESPELLINGS.min((4 << 20) / text.len().max(1)) {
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
        let typed_offset =
            text.get(span.clone()).and_then(|part| part.find(typed)).map(|offset| span.start + offset);
        let (correct_name, offset) = (known.iter().find(|name| key(name) == key(typed)).zip(typed_offset))
            .ok_or_else(|| anyhow!("line {line}: unknown name `{typed}`; {}", did_you_mean(typed, known)))?;
        text.replace_range(offset..offset + typed.len(), correct_name);
    }
    bail!("too many of its keys are in another letter case; write them in lower case")
}
