//! Finds what one build of a proxy offers for following its requests, and chooses among the ways.
//!
//! A site is an instruction to probe. A follower is BPF code that tells which request a socket call is for.

use super::search::{find_sites, has_identifying_text};
use super::site::Site;
use super::{Follower, PROGRAMS, TaskSites, Traffic, tls};
use crate::model::Accounting;
use crate::profiles::{Action, Proxy};
use crate::target::Binary;
use anyhow::{Result, anyhow, ensure};
use std::rc::Rc;

/// What the host and the user allow.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Means {
    /// Whether a build that has a follower of its own, as NGINX does, can be followed at its socket calls.
    pub own_follower: bool,
    /// Whether any other build can be followed at its socket calls.
    pub other_followers: bool,
    /// Whether uprobes are used wherever they suffice.
    pub prefers_uprobes: bool,
}

/// One way to follow a build's requests.
pub struct Method {
    pub accounting: Accounting,
    pub follower: Follower,
    /// The instructions to probe, in order of binary.
    pub sites: Vec<Site>,
}

pub struct Build {
    /// The sites of the proxy's profile. There are none if the build can't be followed by them.
    named: Vec<Site>,
    tasks: TaskSites,
    /// The sites that show an encrypted connection's plaintext. They are looked for only if `named` is empty.
    tls: Vec<Site>,
    follows_sockets: bool,
    follows_http2: bool,
    /// What the user should know of this build.
    pub notes: Vec<String>,
}

/// The sites in a TLS library. If the proxy's HTTP/1 parser is found, its sites replace those on TLS reads.
fn plaintext_sites(binaries: &[Rc<Binary>], has_tasks: bool) -> Vec<Site> {
    let programs = PROGRAMS.iter().filter(|_| has_tasks);
    let mut sites: Vec<_> = programs.flat_map(|program| program.parser_sites(&binaries[0])).collect();
    let has_parser = !sites.is_empty();
    sites.extend(
        tls::sites(binaries).into_iter().filter(|site| !has_parser || site.actions != [Action::Decrypt]),
    );
    sites
}

impl Build {
    /// Searches `binaries`, of which the first is the executable.
    pub fn of(proxy: &Proxy, binaries: &[Rc<Binary>], means: Means) -> Result<Build> {
        let named = find_sites(proxy, binaries);
        let tasks = (named.is_ok() || has_identifying_text(proxy, &binaries[0]))
            .then(|| PROGRAMS.iter().find_map(|program| program.task_sites(proxy, &binaries[0])));
        let tasks = tasks.flatten().unwrap_or_default();
        let has_tasks = means.other_followers && tasks.id_offset.is_some();
        ensure!(
            means.other_followers || !proxy.follow_traffic,
            "following a server by its traffic needs Linux 6.3 or later on x86-64, and no --uprobes"
        );
        let (mut named, mut notes) = match named {
            Ok(found) => (found.sites, found.notes),
            Err(_) if has_tasks => Default::default(),
            Err(error) => return Err(error),
        };
        let mut follows_http2 = !proxy.follow_traffic;
        if proxy.tasks.is_some() && named.iter().all(|site| site.actions != [Action::Accept]) {
            if has_tasks {
                (named, notes) = Default::default();
            }
            follows_http2 = has_tasks && tasks.has_streams;
            if !follows_http2 {
                notes.push(format!(
                    "HTTP/2 requests are not measured in this build of {}; add the USDT marks",
                    proxy.title
                ));
            }
        }
        let tls = if named.is_empty() { plaintext_sites(binaries, has_tasks) } else { Vec::new() };
        Ok(Build { named, tasks, tls, follows_sockets: proxy.follow_sockets, follows_http2, notes })
    }

    /// The offset from a thread's pointer to the id of its running async task, in a build that has such tasks.
    pub fn task_id_offset(&self) -> Option<i32> {
        self.tasks.id_offset
    }

    /// Whether a sample shows which request it is in. Without that, one request that stalls its worker can't
    /// be told from many short ones.
    pub fn shows_requests(&self) -> bool {
        self.tasks.id_offset.is_some() || self.named.iter().any(|site| site.route_is_on_stack)
    }

    /// Whether the status of a response can be read, at least where it is not encrypted.
    pub fn reads_status(&self) -> bool {
        self.named.is_empty() || self.named.iter().any(|site| site.status.is_some())
    }

    pub fn follows_http2(&self) -> bool {
        self.follows_http2
    }

    /// Whether some probe shows the text of an encrypted request.
    pub fn shows_plaintext(&self) -> bool {
        !self.named.is_empty() || !self.tls.is_empty()
    }

    /// Whether the sites to probe depend on the kind of traffic: plain HTTP/1, TLS or HTTP/2.
    pub fn depends_on_traffic(&self, means: Means) -> bool {
        self.tasks.id_offset.is_some() && self.method(means, Traffic::Plain).follower == Follower::Tasks
    }

    /// Chooses the cheapest way that suffices for this traffic.
    pub fn method(&self, means: Means, traffic: Traffic) -> Method {
        let TaskSites { id_offset, for_requests, for_subrequests, .. } = &self.tasks;
        let (follower, is_allowed) = match id_offset {
            Some(_) => (Follower::Tasks, means.other_followers),
            None => (Follower::Nginx, means.own_follower),
        };
        let at_sockets =
            (is_allowed && self.follows_sockets && !means.prefers_uprobes && self.shows_requests())
                .then(|| PROGRAMS.iter().find_map(|program| program.socket_sites(&self.named, traffic)));
        let (accounting, follower, mut sites) = match at_sockets.flatten() {
            Some(sites) => (Accounting::Sockets, follower, [&sites[..], for_subrequests].concat()),
            None if !self.named.is_empty() => (Accounting::Uprobes, Follower::Nothing, self.named.clone()),
            None if id_offset.is_none() => (Accounting::Traffic, Follower::Connections, self.tls.clone()),
            None => {
                (Accounting::Tasks, Follower::Polls, [&for_requests[..], for_subrequests, &self.tls].concat())
            }
        };
        // The linker folds the functions that several kinds of task have in common. The first site at each is kept.
        sites.sort_by_key(|site| (site.binary.id, site.file_offset.0));
        sites.dedup_by(|later, first| later.is_at(first));
        Method { accounting, follower, sites }
    }
}

/// Finds which of the known proxies some binaries are. A profile that would take any server is not tried. The error
/// is `None` unless the executable looks like a proxy that can't be followed.
pub fn recognise<'p>(
    known: &'p [Proxy],
    binaries: &[Rc<Binary>],
    means: Means,
) -> Result<(&'p Proxy, Build), Option<anyhow::Error>> {
    let (mut by_tasks, mut failure) = (None, None);
    for proxy in known.iter().filter(|proxy| !proxy.follow_traffic) {
        let libraries = binaries[1..].iter().filter(|library| proxy.may_use(&library.name));
        match Build::of(proxy, &Vec::from_iter(binaries[..1].iter().chain(libraries).cloned()), means) {
            // USDT marks show more than async tasks do, so a profile whose sites are found is preferred.
            Ok(build) if build.named.is_empty() => by_tasks = Some((proxy, build)),
            Ok(build) => return Ok((proxy, build)),
            Err(error) if has_identifying_text(proxy, &binaries[0]) => {
                let (program, title) = (&binaries[0].name, &proxy.title);
                let fix = "USDT marks would survive any build, and Linux 6.3 or later on x86-64 needs none";
                failure = Some(anyhow!("{program} looks like {title}, but {error}. {fix}"));
            }
            Err(_) => {}
        }
    }
    by_tasks.ok_or(failure)
}
