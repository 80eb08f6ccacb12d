/// Gives its name to the requests that it matches. An empty part matches anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteRule {
    pub name: String,
    pub method: String,
    pub host: String,
    pub path: String,
}

impl RouteRule {
    /// This limit and the next are those of `bpf/records.h`.
    pub const MOST: usize = 32;
    const LONGEST_PATTERN: usize = 63;

    /// Reads `[NAME=][METHOD ][HOST][/PATH]`.
    pub fn parse(text: &str) -> Result<RouteRule, String> {
        const METHODS: [&str; 9] =
            ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PURGE", "QUERY"];
        let named = text.split_once('=').filter(|(name, _)| !name.contains('?'));
        let (name, pattern) =
            named.map_or((text.trim(), text.trim()), |(name, pattern)| (name.trim(), pattern.trim()));
        let (method, place) = match pattern.split_whitespace().collect::<Vec<_>>()[..] {
            [word] if METHODS.contains(&word.to_uppercase().as_str()) => (word, ""),
            [place] => ("", place),
            [method, place] if method.bytes().all(|byte| byte.is_ascii_alphabetic()) => (method, place),
            _ => return Err("write it as [NAME=][METHOD ][HOST][/PATH], like /api/v2 or 'uploads=POST *.example.com/files'".into()),
        };
        let place = place.strip_prefix("https://").or(place.strip_prefix("http://")).unwrap_or(place);
        let (host, path) = place.split_at(place.find('/').unwrap_or(place.len()));
        let mistakes = [
            (name.is_empty(), "the name before `=` is empty; give one"),
            (
                place.contains(['?', '#', ';']),
                "cachelens never reads queries or parameters; match on the path alone",
            ),
            (
                place.contains(['^', '$', '(', '[', '{', '\\', '|']) || place.contains("**"),
                "it is no regular expression; `*` stands for any text within one segment",
            ),
            (host.contains(':'), "hosts are matched without their port; leave it out"),
            (
                host.len().max(path.len()) > RouteRule::LONGEST_PATTERN,
                "a host or a path may have 63 bytes; shorten it, or use `*`",
            ),
        ];
        if let Some((_, why)) = mistakes.iter().find(|(is_made, _)| *is_made) {
            return Err(why.to_string());
        }
        Ok(RouteRule {
            name: name.into(),
            method: method.to_uppercase(),
            host: host.to_lowercase(),
            path: path.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_may_be_left_out() {
        let parts = |text| {
            RouteRule::parse(text).map(|rule| [rule.name, rule.method, rule.host, rule.path].join("|"))
        };
        assert_eq!(parts("/api/*/items").unwrap(), "/api/*/items|||/api/*/items");
        assert_eq!(parts(" up = post https://*.Example.com/Files ").unwrap(), "up|POST|*.example.com|/Files");
        assert_eq!(parts("delete").unwrap(), "delete|DELETE||");
        assert!(
            ["", "=/a", "/a?b=1", "^/a", "a.example:80", "GET /a /b"].iter().all(|text| parts(text).is_err())
        );
    }
}
