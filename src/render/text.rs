//! Escapes untrusted text, such as a route or a symbol name, so that it is safe to print.

/// Whether the character is a control, which a terminal would obey; a Unicode line separator or bidirectional
/// control, which would break or reorder the line; or U+FFFE or U+FFFF, which XML forbids.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

fn replace_unsafe(text: &str, escape: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    text.chars().for_each(|c| if is_unsafe(c) { safe += &escape(c) } else { safe.push(c) });
    safe
}

/// Spells out each character that is unsafe to print.
pub fn printable(text: &str) -> String {
    replace_unsafe(text, |c| c.escape_default().collect())
}

/// Escapes the unsafe characters that JSON allows raw in a string. The JSON's value stays the same.
pub fn printable_json(json: &str) -> String {
    replace_unsafe(json, |c| if c == '\n' { c.into() } else { format!("\\u{:04x}", u32::from(c)) })
}

/// Escapes as `printable` does but keeps line breaks, for cachelens's own messages.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_value_and_loses_its_controls() {
        let value = serde_json::json!({ "route": "/a\u{9b}2J\u{202e}\u{7f}\nµ" });
        let text = printable_json(&serde_json::to_string_pretty(&value).unwrap());
        assert!(text.lines().count() == 3 && text.lines().all(|line| line == printable(line)), "{text}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), value);
    }

    #[test]
    fn escapes_and_newlines_are_spelt_out() {
        assert_eq!(printable("a\x1b[2J\nµ<'\u{202e}"), "a\\u{1b}[2J\\nµ<'\\u{202e}");
    }
}
