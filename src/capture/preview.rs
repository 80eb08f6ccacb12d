//! Finds out how a recording would follow a process's requests, from its files alone. Nothing is attached.

use super::hooks::Hooks;
use crate::model::{Accounting, Pid};
use crate::profiles::Profiles;
use crate::proxies::{Build, Traffic, interpreter_in, recognise};
use crate::target::{AddressSpace, Binaries, Binary, Selection, debug_file, listens_on_tcp};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::rc::Rc;

/// What a recording of some processes would give.
pub struct Preview {
    pub program: String,
    /// How their requests would be followed, or why they would not be.
    pub requests: Result<Following, String>,
    /// Whether the executable has names for its functions, beyond those that it exports.
    pub has_symbols: bool,
    /// The binaries through which no stack can be walked.
    pub without_unwind_rules: Vec<String>,
    /// Whether the frames of its interpreter can be named, if it has one.
    pub interpreter: Option<Result<(), String>>,
}

pub struct Following {
    pub title: String,
    /// The method for plain HTTP/1.
    pub accounting: Accounting,
    /// The method for HTTP/2, if there is one.
    pub for_http2: Option<Accounting>,
    pub reads_status: bool,
    /// Whether the text of an encrypted request is sure to be read.
    pub reads_encrypted: bool,
    pub watches_stalls: bool,
    pub notes: Vec<String>,
}

/// The executable and then the libraries, each with its debug file looked for.
fn code_of(pid: Pid, binaries: &mut Binaries, debug_dirs: &[PathBuf]) -> Option<Vec<Rc<Binary>>> {
    let (executable, space) = (binaries.executable(pid)?, AddressSpace::read(pid, binaries)?);
    let mut code = vec![executable];
    for library in space.binaries() {
        if code.iter().all(|known| known.id != library.id) {
            code.push(library.clone());
        }
    }
    code.iter().for_each(|binary| _ = debug_file::find(binary, debug_dirs, &space.root));
    Some(code)
}

fn following(title: &str, build: Build, hooks: Hooks) -> Following {
    let [accounting, for_http2] =
        [Traffic::Plain, Traffic::Hidden].map(|traffic| build.method(hooks.means, traffic).accounting);
    Following {
        title: title.into(),
        accounting,
        for_http2: build.follows_http2().then_some(for_http2),
        reads_status: build.reads_status(),
        reads_encrypted: build.shows_plaintext(),
        watches_stalls: hooks.turns && build.shows_requests(),
        notes: build.notes,
    }
}

/// Looks at a process and its descendants, and describes the first that a recording would probe.
pub fn preview(pid: Pid, debug_dirs: &[PathBuf], profiles: &Profiles) -> Result<Preview> {
    let (hooks, mut binaries) = (Hooks::of_this_kernel(), Binaries::default());
    let pids = Selection::Pids(vec![pid]).processes()?;
    let mut all: Vec<_> =
        pids.into_iter().filter_map(|pid| Some((pid, code_of(pid, &mut binaries, debug_dirs)?))).collect();
    let has_listener = all.iter().any(|&(pid, _)| listens_on_tcp(pid));
    all.dedup_by_key(|(_, code)| code[0].id);
    let mut found: Vec<_> =
        all.iter().map(|(_, code)| (code, recognise(&profiles.proxies, code, hooks.means))).collect();
    found.sort_by_key(|(_, recognised)| recognised.is_err());
    let (code, recognised) = found
        .into_iter()
        .next()
        .with_context(|| format!("can't read the files of process {pid}; run with sudo"))?;
    let any_server = profiles.proxies.iter().find(|proxy| proxy.follow_traffic).filter(|_| has_listener);
    let requests = match (recognised, any_server) {
        (Ok((proxy, build)), _) => Ok(following(&proxy.title, build, hooks)),
        (Err(near_miss), Some(proxy)) => (Build::of(proxy, code, hooks.means)
            .map(|build| following(&proxy.title, build, hooks)))
        .map_err(|error| near_miss.unwrap_or(error).to_string()),
        (Err(near_miss), None) => Err(near_miss
            .map_or("it is no known proxy, and listens on no TCP port".into(), |why| why.to_string())),
    };
    let bare = code.iter().filter(|binary| binary.lacks_unwind_rules());
    Ok(Preview {
        program: code[0].name.clone(),
        requests,
        has_symbols: code[0].has_symbols(),
        without_unwind_rules: bare.map(|binary| binary.name.clone()).collect(),
        interpreter: code.iter().find_map(|binary| interpreter_in(binary)).map(|layout| layout.map(drop)),
    })
}
