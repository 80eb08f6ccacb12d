//! Parses the `--route` option. A route is a class of requests whose costs are reported together, and a rule
//! defines one by method, host and path.

/// A pattern that assigns the requests it matches to the route `name`. An empty method, host or path matches
/// anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteRule {
    pub name: String,
    pub method: String,
    pub host: String,
    pub path: String,
}

/// Whether a segment of a path is written as `:id` or `{id}`.
fn is_placeholder(segment: &str) -> bool {
    let name = segment.strip_prefix(':').or_else(|| segment.strip_prefix('{')?.strip_suffix('}'));
    name.is_some_and(|name| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)))
}

impl RouteRule {
    /// The maximum number of rules, equal to `MAX_ROUTE_RULES` in `bpf/shared/limits.h`.
    pub const MAX_RULES: usize = 32;
    /// The longest host or path: `PATTERN_BYTES` in `bpf/shared/limits.h`, less the terminating zero.
    const MAX_PATTERN_BYTES: usize = 63;

    /// Reads `[NAME=][METHOD ][HOST][/PATH]`.
    pub fn parse(text: &str) -> Result<RouteRule, String> {
        const METHODS: [&str; 9] =
            ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PURGE", "QUERY"];
        let named = text.split_once('=').filter(|(name, _)| !name.contains('?'));
        let (name, pattern) =
            named.map_or((text.trim(), text.trim()), |(name, pattern)| (name.trim(), pattern.trim()));
        let (method, url) = match pattern.split_whitespace().collect::<Vec<_>>()[..] {
            [word] if METHODS.contains(&word.to_uppercase().as_str()) => (word, ""),
            [url] => ("", url),
            [method, url] if method.bytes().all(|byte| byte.is_ascii_alphabetic()) => (method, url),
            _ => return Err("write it as [NAME=][METHOD ][HOST][/PATH], like /api/v2 or 'uploads=POST *.example.com/files'".into()),
        };
        let url = url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or(url);
        let (host, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        let path = Vec::from_iter(
            path.split('/').map(|segment| if is_placeholder(segment) { "*" } else { segment }),
        )
        .join("/");
        let url = format!("{host}{path}");
        let mistakes = [
            (name.is_empty(), "the name before `=` is empty; give one"),
            (
                url.contains(['?', '#', ';']),
                "cachelens never reads queries or parameters; match on the path alone",
            ),
            (
                url.contains(['^', '$', '(', '[', '{', '\\', '|']) || url.contains("**"),
                "it is no regular expression; `*` stands for any text within one segment, and `:name` for a whole one",
            ),
            (host.contains(':'), "hosts are matched without their port; leave it out"),
            (
                host.len().max(path.len()) > RouteRule::MAX_PATTERN_BYTES,
                "a host or a path may have 63 bytes; shorten it, or use `*`",
            ),
        ];
        if let Some((_, why)) = mistakes.iter().find(|(applies, _)| *applies) {
            return Err(why.to_string());
        }
        Ok(RouteRule { name: name.into(), method: method.to_uppercase(), host: host.to_lowercase(), path })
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
        assert_eq!(parts("/users/:id/{item_id}/a:b").unwrap(), "/users/:id/{item_id}/a:b|||/users/*/*/a:b");
        assert_eq!(parts("delete").unwrap(), "delete|DELETE||");
        assert!(
            ["", "=/a", "/a?b=1", "^/a", "a.example:80", "GET /a /b"].iter().all(|text| parts(text).is_err())
        );
    }
}
