//! What a chunk's name and its file say about a function.

use crate::model::Pid;
use std::io::{BufRead, BufReader, Read};

const MOST_SOURCE_BYTES: u64 = 4 << 20;

/// A chunk's name for a frame. `@` begins a path and `=` a label. Anything else is the source itself, which is not
/// stored.
pub fn short_name(chunk: &str) -> String {
    match chunk.split_at_checked(1) {
        Some(("@", path)) => {
            let parts = if path.ends_with("/init.lua") { 1 } else { 0 };
            path.rmatch_indices('/').nth(parts).map_or(path, |(at, _)| &path[at + 1..]).into()
        }
        Some(("=", label)) => label.into(),
        _ => "[string]".into(),
    }
}

/// A Lua function has no name of its own, and a tail call hides the one that it was called by. The line that
/// defines it usually has one.
pub fn defined_name(pid: Pid, chunk: &str, line: u64) -> Option<String> {
    let path = chunk.strip_prefix('@')?;
    let path = format!("/proc/{pid}/{}/{path}", if path.starts_with('/') { "root" } else { "cwd" });
    std::fs::metadata(&path).ok().filter(|metadata| metadata.is_file())?;
    let text = BufReader::new(std::fs::File::open(path).ok()?.take(MOST_SOURCE_BYTES));
    name_on(&String::from_utf8_lossy(
        &text.split(b'\n').nth(usize::try_from(line.checked_sub(1)?).ok()?)?.ok()?,
    ))
}

fn name_on(line: &str) -> Option<String> {
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    let whole_word = |&(at, word): &(usize, &str)| {
        !line[..at].ends_with(in_name) && !line[at + word.len()..].starts_with(in_name)
    };
    let [(at, word)] = line.match_indices("function").filter(whole_word).collect::<Vec<_>>()[..] else {
        return None;
    };
    let declared = line[at + word.len()..].split_once('(')?.0.trim();
    let path =
        if declared.is_empty() { line[..at].trim_end().strip_suffix('=')?.trim_end() } else { declared };
    path.rsplit(|c| !in_name(c)).next().filter(|name| !name.is_empty()).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_define_a_function_gives_its_name() {
        for line in [
            "local function go(x)",
            "function _M.go ()",
            "function a.b:go(...)",
            "  go = function(x)",
            "local go=function()",
        ] {
            assert_eq!(name_on(line).as_deref(), Some("go"), "{line}");
        }
        assert_eq!(
            ["pcall(function()", "x = functions(1)", "t[1] = function()"].map(name_on),
            [None, None, None]
        );
    }

    #[test]
    fn source_text_is_never_kept() {
        assert_eq!(
            ["@/a/b.lua", "@/a/b/init.lua", "=label", "key = 'secret'"].map(short_name),
            ["b.lua", "b/init.lua", "label", "[string]"]
        );
    }
}
