//! Where a proxy's requests start, pause and end.

use super::Profile;
use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    /// Text whose presence marks a binary as this proxy even with no symbols, so that we can say so.
    pub marker: Option<String>,
    /// The file names of libraries that may hold its functions.
    #[serde(default)]
    pub libraries: Vec<String>,
    /// The stacks that are in a TLS handshake, beside those with `handshake` in a function's name.
    pub handshake: Option<StackPattern>,
    pub probes: Vec<Probe>,
}

/// A test on a stack, in which each string is a part of a function's name.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StackPattern {
    /// A stack must have all of these.
    pub with: Vec<String>,
    /// A stack must have none of these.
    #[serde(default)]
    pub without: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    /// The functions to probe. Every copy of each is probed, and at least one must exist.
    #[serde(default)]
    pub symbols: Vec<String>,
    /// Probe their calls to this function, and not their entries.
    pub at_call: Option<String>,
    /// Probe where their calls through a pointer return, and not their entries.
    #[serde(default)]
    pub after_callbacks: bool,
    /// A USDT mark, as `provider:name`, in place of symbols.
    pub mark: Option<String>,
    pub actions: Vec<Action>,
    #[serde(default)]
    pub key: Key,
    #[serde(default)]
    pub route: RouteSource,
    /// Where an end finds the response's status.
    pub status: Option<StatusSource>,
    /// Whether a build may lack the function.
    #[serde(default)]
    pub optional: bool,
    /// The probe is left out of a build that lacks this function.
    pub only_with: Option<String>,
}

impl Probe {
    /// Where the route is, if this is a probe at which a request's route is read.
    pub fn route_to_read(&self) -> Option<&RouteSource> {
        (self.actions.contains(&Action::Start) || self.actions == [Action::Accept]).then_some(&self.route)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StatusSource {
    /// The field of the first argument that `$status` reads.
    Nginx,
    /// At this offset from the first argument.
    Arg0Field(u32),
    Arg1,
}

/// What reaching a probe means. `enum action` in `bpf/records.h` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    End,
    Start,
    Resume,
    Suspend,
    Poll,
    Backdate,
    Linger,
    Tentative,
    EnterShared,
    LeaveShared,
    Accept,
    Spawn,
}

/// What identifies the request at a probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Key {
    /// Whatever the thread last started or resumed.
    #[default]
    Current,
    /// Whatever it last suspended.
    Suspended,
    Thread,
    Arg0,
    Arg1,
    /// The pointer at this offset from the first argument.
    Arg0Field(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RouteSource {
    /// The name of the probed symbol.
    #[default]
    Symbol,
    /// The field of the first argument that this NGINX variable reads.
    NginxVariable(String),
    /// The second and third arguments are the address and length of an HTTP/1 request.
    RequestLine,
    /// A length and then a pointer, at this offset from the first argument.
    Arg0String(u32),
    /// The first argument is Pingora's `RequestHeader`.
    PingoraHeader,
    /// The second and third arguments are the address and length of a path, or of a name.
    Arguments,
}

pub const CUSTOM: &str = "custom";

impl Proxy {
    /// Whether it is a pair of functions that the user named, in what may be any kind of program.
    pub fn is_custom(&self) -> bool {
        self.name == CUSTOM
    }

    /// A proxy whose requests are the time on one thread between the calls of two functions.
    pub fn between(start: &str, end: &str) -> Proxy {
        let probe = |symbol: &str, actions: &[Action]| Probe {
            symbols: vec![symbol.into()],
            actions: actions.into(),
            key: Key::Thread,
            ..Probe::default()
        };
        let probes = if start == end {
            vec![probe(start, &[Action::End, Action::Start, Action::Tentative])]
        } else {
            vec![probe(start, &[Action::Start]), probe(end, &[Action::End])]
        };
        Proxy {
            name: CUSTOM.into(),
            title: "the program".into(),
            marker: None,
            libraries: Vec::new(),
            handshake: None,
            probes,
        }
    }

    /// Each of `starts` begins a request, which the one `end` ends.
    pub fn from_any(starts: &[&str], end: &str) -> Proxy {
        let mut proxy = Proxy::between(starts[0], end);
        proxy.probes[0].symbols = starts.iter().map(|&start| start.into()).collect();
        proxy
    }
}

impl Profile for Proxy {
    const FOLDER: &str = "proxies";

    fn finish(&mut self, name: &str) -> Result<()> {
        self.name = name.into();
        for (action, word) in [(Action::Start, "start"), (Action::End, "end")] {
            ensure!(
                self.probes.iter().any(|p| p.actions.contains(&action)),
                "no probe has the action `{word}`"
            );
        }
        for probe in &self.probes {
            let has = |action| probe.actions.contains(&action);
            ensure!(
                probe.symbols.is_empty() == probe.mark.is_some() && !probe.actions.is_empty(),
                "a probe needs actions, and either symbols or a mark"
            );
            ensure!(
                probe.actions.len() == 1
                    || ![Action::EnterShared, Action::LeaveShared, Action::Accept, Action::Spawn]
                        .into_iter()
                        .any(has),
                "`enter-shared`, `leave-shared`, `accept` and `spawn` each need a probe of their own"
            );
            ensure!(
                !has(Action::Backdate) || !has(Action::End) && (has(Action::Start) || has(Action::Resume)),
                "`backdate` goes with `start` or `resume`, and not with `end`"
            );
        }
        Ok(())
    }
}
