//! Makes untrusted text harmless.

/// Spells out whatever a terminal would obey, XML would refuse, or would reorder the line.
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

/// The same for our own messages, which may have several lines.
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
