//! Escapes untrusted text, such as a route or a symbol name, so that it is safe to print.

/// Escapes control characters, which a terminal would obey; Unicode line separators and bidirectional
/// controls, which would break or reorder the line; and U+FFFE and U+FFFF, which XML forbids.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}' => {
                safe.extend(c.escape_default())
            }
            _ if c.is_control() => safe.extend(c.escape_default()),
            _ => safe.push(c),
        }
    }
    safe
}

/// Escapes as `printable` does but keeps line breaks, for cachelens's own messages.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_newlines_are_spelt_out() {
        assert_eq!(printable("a\x1b[2J\nµ<'\u{202e}"), "a\\u{1b}[2J\\nµ<'\\u{202e}");
    }
}
