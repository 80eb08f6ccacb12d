//! Parses proxy profiles, which name the functions at which a proxy's requests start, pause and end, so that
//! uprobes can be put there. A profile also says where to read a request's route: the class, usually taken
//! from its path, under which its costs are reported.

use super::Profile;
use crate::model::Meta;
use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    /// A string that identifies a binary as this proxy even if it is stripped, so that an error can name the
    /// proxy.
    pub marker: Option<String>,
    /// The prefixes of the file names of the shared libraries that may hold the proxy's functions.
    #[serde(default)]
    pub libraries: Vec<String>,
    /// A pattern for the stacks that are in a TLS handshake, beside those with `handshake` in a function's
    /// name.
    pub handshake: Option<StackPattern>,
    /// A pattern for the stacks that work on QUIC's packets.
    pub quic: Option<StackPattern>,
    /// Which of the proxy's async tasks serve requests, for a build that lacks the functions of `probes`.
    pub tasks: Option<Tasks>,
    /// Whether requests are followed by the bytes on the sockets alone. Such a profile needs no `probes`.
    #[serde(default)]
    pub follow_traffic: bool,
    /// Whether requests are followed at the proxy's socket calls where the kernel and the build allow it. Few
    /// of the `probes` are then attached, or none.
    #[serde(default)]
    pub follow_sockets: bool,
    #[serde(default)]
    pub probes: Vec<Probe>,
}

/// Tells the kinds of tokio task apart by the path of the source file that each is written in. A path must have all the
/// parts that are given.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tasks {
    /// The task that serves one HTTP/2 stream.
    pub stream: Vec<String>,
    /// The task of a subrequest.
    pub subrequest: Vec<String>,
}

/// A test on a stack, in which each string is a substring of a function's name.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StackPattern {
    /// The substrings that must all appear in the stack.
    pub with: Vec<String>,
    /// The substrings that must not appear in the stack.
    #[serde(default)]
    pub without: Vec<String>,
}

/// A place to put uprobes, and what reaching it means for the request.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    /// The functions to probe. Every copy of each is probed, and at least one must exist.
    #[serde(default)]
    pub symbols: Vec<String>,
    /// In place of `symbols`, a string literal that identifies a function with no symbol: the one using it.
    pub user_of: Option<String>,
    /// If set, the probes go at every call of `symbols`, which may be imported, or where those calls return.
    pub in_callers: Option<CallEdge>,
    /// If set, the probes go where `symbols` call this function, and not at their entries.
    pub at_call: Option<String>,
    /// If set, the probes go where the indirect calls in `symbols` return, and not at their entries.
    #[serde(default)]
    pub after_callbacks: bool,
    /// A USDT probe, as `provider:name`, to use in place of `symbols`.
    pub mark: Option<String>,
    pub actions: Vec<Action>,
    #[serde(default)]
    pub key: Key,
    #[serde(default)]
    pub route: RouteSource,
    /// Where a probe that ends a request, or sees its response, finds the response's HTTP status.
    pub status: Option<StatusSource>,
    /// Whether every request reaches the probe, so that too few hits show a fault.
    #[serde(default)]
    pub on_every_request: bool,
    /// Whether a build may lack the function.
    #[serde(default)]
    pub optional: bool,
    /// The probe is left out of a build that lacks this function.
    pub only_with: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallEdge {
    Before,
    After,
}

impl Probe {
    /// A probe with only these actions, for an instruction that cachelens finds without a profile.
    pub fn doing(actions: &[Action], key: Key) -> Probe {
        Probe { actions: actions.into(), key, ..Probe::default() }
    }

    /// Where the route is, if this is a probe at which a request's route is read.
    pub fn route_to_read(&self) -> Option<&RouteSource> {
        (self.actions.contains(&Action::Start) || self.actions == [Action::Accept]).then_some(&self.route)
    }
}

/// Where the response's HTTP status is, among the probed function's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StatusSource {
    /// The status is the field of the first argument that NGINX's `$status` variable reads.
    Nginx,
    /// The status is in Pingora's `ResponseHeader`, which a probe with `Action::Respond` reads.
    Pingora,
    /// The status is at this offset from the address in the first argument.
    Arg0Field(u32),
    Arg1,
}

/// What reaching a probe means for a request. The variants match `enum action` in `bpf/shared/settings.h`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    End,
    Start,
    /// The thread takes up work on a request that had paused.
    Resume,
    /// The thread stops work on a request that has not ended.
    Suspend,
    /// The thread's event loop polls for I/O.
    Poll,
    /// With `Start` or `Resume`: the work since the thread's previous probe was this request's too.
    Backdate,
    /// With `End`: the request is also charged for the thread's work up to the next switch of request.
    Linger,
    /// With `Start` or `End`: the probe is also reached when there is no request to start or end.
    Tentative,
    /// Work that belongs to no request begins, such as a TLS handshake.
    EnterShared,
    /// The work that `EnterShared` began is over.
    LeaveShared,
    /// The thread has accepted a request, which starts in the next task that the thread spawns.
    Accept,
    /// The thread spawns a task.
    Spawn,
    /// The running request sends a response, whose header the probe's key points to.
    Respond,
    /// A TLS library is asked to fill the buffer in its second argument. No profile names this action or the next.
    #[serde(skip)]
    Decrypt,
    /// A TLS library is asked to send what the buffer in its second argument holds.
    #[serde(skip)]
    Encrypt,
}

/// What identifies the request at a probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Key {
    /// The request is the one that the thread last started or resumed.
    #[default]
    Current,
    /// The request is the one that the thread last suspended.
    Suspended,
    /// The thread's id identifies the request.
    Thread,
    Arg0,
    Arg1,
    /// The pointer at this offset from the address in the first argument identifies the request.
    Arg0Field(u32),
}

/// Where a probe reads the path or the name that decides a request's route.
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

/// The name of a profile that is built from functions named on the command line.
const CUSTOM: &str = Meta::CUSTOM_PROXY;

impl Proxy {
    /// Whether the profile was built from functions that the user named. The target may then be any program.
    pub fn is_custom(&self) -> bool {
        self.name == CUSTOM
    }

    /// Whether a shared library with this file name may hold the proxy's functions.
    pub fn may_use(&self, library: &str) -> bool {
        self.libraries.iter().any(|start| library.starts_with(start))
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
        Proxy { name: CUSTOM.into(), title: "the program".into(), probes, ..Proxy::default() }
    }

    /// A proxy whose requests begin at a call of any function in `starts`, and finish at a call of `end`.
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
                self.follow_traffic || self.probes.iter().any(|probe| probe.actions.contains(&action)),
                "no probe has the action `{word}`"
            );
        }
        for probe in &self.probes {
            let has = |action| probe.actions.contains(&action);
            ensure!(
                [!probe.symbols.is_empty(), probe.mark.is_some(), probe.user_of.is_some()]
                    .into_iter()
                    .filter(|&is_given| is_given)
                    .count()
                    == 1
                    && !probe.actions.is_empty(),
                "a probe needs actions, and either symbols or a mark or `user_of`"
            );
            ensure!(
                probe.actions.len() == 1
                    || ![
                        Action::EnterShared,
                        Action::LeaveShared,
                        Action::Accept,
                        Action::Spawn,
                        Action::Respond
                    ]
                    .into_iter()
                    .any(has),
                "`enter-shared`, `leave-shared`, `accept`, `spawn` and `respond` each need a probe of their own"
            );
            ensure!(
                !has(Action::Backdate) || !has(Action::End) && (has(Action::Start) || has(Action::Resume)),
                "`backdate` goes with `start` or `resume`, and not with `end`"
            );
        }
        Ok(())
    }
}
