//! Finds the sites (instructions to probe) in Pingora's async tasks, in an executable with no symbols.
//! `bpf/proxies/pingora_sockets.h` handles their hits.

use super::tokio::{Runtime, TaskKind};
use crate::profiles::{Action, Key, Probe, Tasks};
use crate::proxies::TaskSites;
use crate::proxies::site::Site;
use crate::target::functions::Function;
use crate::target::{Binary, ElfAddress};
use std::rc::Rc;

/// The site at the start of one of a task's functions.
fn function_site(binary: &Rc<Binary>, kind: &TaskKind, action: Action, entry: ElfAddress) -> Option<Site> {
    let site = Site::new(
        binary,
        &Probe::doing(&[action], Key::Arg0Field(kind.id_offset)),
        "a task's function",
        entry,
    );
    Some(site.ok()?.moved_to_emulated_instruction(entry, Function::at(binary, entry)?.size))
}

pub fn sites(tasks: &Tasks, binary: &Rc<Binary>) -> TaskSites {
    let runtime = Runtime::of(binary);
    let files: Vec<_> = runtime.kinds.iter().map(|kind| runtime.source_files(kind)).collect();
    let kinds_in = |parts: &[String]| {
        let is_wanted = |file: &&str| parts.iter().all(|part| file.contains(part));
        let kinds = runtime.kinds.iter().zip(&files).filter(|(_, files)| files.iter().any(is_wanted));
        Vec::from_iter(kinds.map(|(kind, _)| kind))
    };
    // Gives the sites at which tasks of these kinds are spawned, polled and freed. It gives none unless a
    // spawn is found, since a task's accounting starts there.
    let lifecycle_sites = |kinds: &[&TaskKind], spawning: Action| {
        let spawn_sites = runtime.spawns(kinds).into_iter().filter_map(|spawn| {
            let site =
                Site::new(binary, &Probe::doing(&[spawning], Key::Current), "a task's spawn", spawn.address)
                    .ok()?;
            Some(Site {
                operands: Some(vec![spawn.id]),
                route: None,
                single_stepped: !spawn.is_cheap,
                ..site
            })
        });
        let mut sites = Vec::from_iter(spawn_sites);
        for kind in if sites.is_empty() { &[] } else { kinds } {
            sites.extend(function_site(binary, kind, Action::Resume, kind.poll));
            sites.extend(function_site(binary, kind, Action::End, kind.dealloc));
        }
        sites
    };
    let streams = kinds_in(&tasks.stream);
    let mut subrequests = kinds_in(&tasks.subrequest);
    subrequests.retain(|kind| streams.iter().all(|stream| stream.poll != kind.poll));
    let mut for_requests = lifecycle_sites(&streams, Action::Accept);
    let has_streams = !for_requests.is_empty();
    for_requests.extend(
        runtime.kinds.iter().filter_map(|kind| function_site(binary, kind, Action::Resume, kind.poll)),
    );
    let for_subrequests = lifecycle_sites(&subrequests, Action::Spawn);
    TaskSites { id_offset: runtime.id_offset(), for_requests, for_subrequests, has_streams }
}
