//! Finds a Lua function's name in its source file, and shortens the name of its chunk. A chunk is Lua's unit
//! of loaded source, usually a file.

use crate::model::Pid;
use std::io::{BufRead, BufReader, Read};

/// How far into a source file a definition is looked for, which bounds the time of one lookup.
const MAX_SOURCE_BYTES: u64 = 4 << 20;

/// Shortens a chunk's name for display. `@` begins a path and `=` a label. Any other name is the source text
/// itself, which may hold secrets and is never stored.
pub fn short_name(chunk: &str) -> String {
    match chunk.split_at_checked(1) {
        Some(("@", path)) => {
            let folders_kept = if path.ends_with("/init.lua") { 1 } else { 0 };
            path.rmatch_indices('/').nth(folders_kept).map_or(path, |(at, _)| &path[at + 1..]).into()
        }
        Some(("=", label)) => label.into(),
        _ => "[string]".into(),
    }
}

/// Reads a function's name from the source line that defines it. A Lua function has no name of its own, and a
/// tail call hides the name that it was called by.
pub fn defined_name(pid: Pid, chunk: &str, line: u64) -> Option<String> {
    let path = chunk.strip_prefix('@')?;
    let path = format!("/proc/{pid}/{}/{path}", if path.starts_with('/') { "root" } else { "cwd" });
    std::fs::metadata(&path).ok().filter(|metadata| metadata.is_file())?;
    let text = BufReader::new(std::fs::File::open(path).ok()?.take(MAX_SOURCE_BYTES));
    function_name_on_line(&String::from_utf8_lossy(
        &text.split(b'\n').nth(usize::try_from(line.checked_sub(1)?).ok()?)?.ok()?,
    ))
}

/// The name of the function that a line of source defines, if the line defines exactly one.
fn function_name_on_line(line: &str) -> Option<String> {
    let is_name_char = |c: char| c.is_alphanumeric() || c == '_';
    let whole_word = |&(at, word): &(usize, &str)| {
        !line[..at].ends_with(is_name_char) && !line[at + word.len()..].starts_with(is_name_char)
    };
    let [(at, word)] = line.match_indices("function").filter(whole_word).collect::<Vec<_>>()[..] else {
        return None;
    };
    let declared = line[at + word.len()..].split_once('(')?.0.trim();
    let path =
        if declared.is_empty() { line[..at].trim_end().strip_suffix('=')?.trim_end() } else { declared };
    path.rsplit(|c| !is_name_char(c)).next().filter(|name| !name.is_empty()).map(Into::into)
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
            assert_eq!(function_name_on_line(line).as_deref(), Some("go"), "{line}");
        }
        assert_eq!(
            ["pcall(function()", "x = functions(1)", "t[1] = function()"].map(function_name_on_line),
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
