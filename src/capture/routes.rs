//! Names routes, and maps BPF's numbers for them to the recording's.
//!
//! A route is a class of requests whose costs are added up together, usually by path. BPF numbers routes as
//! it meets them, and a recording numbers only those that it uses. When BPF's numbers run out, cheap routes
//! lose theirs to dearer ones. Such a number drains (waits until no request in flight carries it) before it
//! is reused.

use super::in_flight::routes_in_flight;
use super::programs::{Programs, types};
use super::records::Plain;
use super::standings::Standings;
use crate::model::{Interner, OTHER_ROUTE, RouteId, RouteRule, STREAM_ROUTE};
use libbpf_rs::{MapCore, MapFlags};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;

/// BPF's number for `(other)`, the route of the requests that get no route of their own.
const OTHER: u32 = 0;
/// The most named routes, which is `MAX_ROUTES` in `bpf/shared/limits.h` less one for `(other)`.
const MAX_NAMED_ROUTES: u32 = 1024;
/// `STREAM_ROUTE` in `bpf/shared/limits.h`.
const STREAM: u32 = MAX_NAMED_ROUTES + 1;

/// How requests are divided into routes.
pub struct RouteOptions {
    pub max_routes: u32,
    pub rules: Vec<RouteRule>,
    /// How many segments of the path name a route when no rule matches.
    pub depth: u32,
    pub by_host: bool,
    pub by_method: bool,
    /// Whether each route is divided by the class of HTTP status, such as 2xx.
    pub by_status: bool,
}

impl RouteOptions {
    /// Up to `max_routes` routes, by the first segment of the path.
    pub fn plain(max_routes: u32) -> RouteOptions {
        RouteOptions {
            max_routes,
            rules: Vec::new(),
            depth: 1,
            by_host: false,
            by_method: false,
            by_status: false,
        }
    }

    /// The most routes that can have a name of their own. Each rule has one, beside `max_routes`.
    pub fn most_named(&self) -> u32 {
        (self.max_routes + self.rules.len() as u32).min(MAX_NAMED_ROUTES)
    }
}

impl Default for RouteOptions {
    fn default() -> RouteOptions {
        RouteOptions::plain(1)
    }
}

/// A route that BPF has numbered.
struct Numbered {
    name: String,
    /// The route's key in BPF's map. A route that a rule or a profile names has none, and keeps its number.
    key: Option<types::route_name>,
}

pub struct Routes {
    by_kernel_id: BTreeMap<u32, Numbered>,
    pub names: Interner<String, RouteId>,
    standings: Standings,
    /// The numbers that have lost their names, and that requests in flight may still carry.
    draining: Vec<u32>,
    /// The recording's routes that have lost their numbers since this was last emptied.
    pub retired: Vec<RouteId>,
}

impl Routes {
    pub fn new(programs: &mut Programs, options: &RouteOptions) -> Routes {
        fn padded<const N: usize>(text: &str) -> [u8; N] {
            std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
        }
        let rules = &options.rules;
        programs.routes_used().store(OTHER + 1, SeqCst);
        programs.route_depth().store(options.depth, SeqCst);
        programs.by_host().store(options.by_host.into(), SeqCst);
        programs.by_method().store(options.by_method.into(), SeqCst);
        programs.by_status().store(options.by_status.into(), SeqCst);
        programs.rules_need_host().store(rules.iter().any(|rule| !rule.host.is_empty()).into(), SeqCst);
        let built_in = [(OTHER, OTHER_ROUTE), (STREAM, STREAM_ROUTE)];
        let mut routes = Routes {
            by_kernel_id: built_in.map(|(id, name)| (id, Numbered { name: name.into(), key: None })).into(),
            names: Interner::default(),
            standings: Standings::default(),
            draining: Vec::new(),
            retired: Vec::new(),
        };
        let encode = |rule: &RouteRule| types::route_rule {
            route: routes.fixed(programs, &rule.name),
            pad: 0,
            method: u64::from_le_bytes(padded(&rule.method)),
            host: padded(&rule.host),
            path: padded(&rule.path),
        };
        let encoded: Vec<_> = rules.iter().map(encode).collect();
        programs.set_route_rules(&encoded);
        routes
    }

    /// Returns BPF's number for a route whose name is known in advance, from a rule or a proxy's profile. A
    /// new name is given the next number, or that of `(other)` if none is left.
    pub fn fixed(&mut self, programs: &Programs, name: &str) -> u32 {
        if let Some((&id, _)) =
            self.by_kernel_id.iter().find(|(_, known)| known.name == name && known.key.is_none())
        {
            return id;
        }
        let id = programs.routes_used().fetch_add(1, SeqCst);
        if id >= programs.load_options.routes {
            return OTHER;
        }
        self.by_kernel_id.insert(id, Numbered { name: name.into(), key: None });
        id
    }

    fn name_of(&self, kernel_id: u32) -> &str {
        self.by_kernel_id.get(&kernel_id).map_or(OTHER_ROUTE, |route| &route.name)
    }

    /// The route name for a key of BPF's map.
    fn spell(&self, key: &types::route_name) -> String {
        let text = String::from_utf8_lossy(key.text.split(|&byte| byte == 0).next().unwrap_or_default());
        let parent = if key.parent == 0 { "" } else { self.name_of(key.parent.into()) };
        let gap = if text.is_empty() || text.ends_with(' ') || parent.starts_with('/') { "" } else { " " };
        let name = format!("{text}{gap}{parent}");
        let name = Some(name.trim_end()).filter(|name| !name.is_empty()).unwrap_or("(unnamed)");
        if key.status_class == 0 { name.into() } else { format!("{name} {}xx", key.status_class) }
    }

    fn read_names(&mut self, programs: &Programs) {
        let map = &programs.skeleton.maps.cl_routes;
        let entry = |key: Vec<u8>| {
            let id = bytemuck::pod_read_unaligned::<u32>(&map.lookup(&key, MapFlags::ANY).ok()??);
            Some((id, types::route_name::from_bytes(&key)))
        };
        let mut entries: Vec<_> = map.keys().filter_map(entry).collect();
        // A route is named before the classes of status that divide it.
        entries.sort_by_key(|(_, key)| key.status_class);
        for (id, key) in entries {
            self.by_kernel_id.insert(id, Numbered { name: self.spell(&key), key: Some(key) });
        }
    }

    /// Returns the recording's number for the route that BPF numbers `kernel_id`.
    pub fn index(&mut self, programs: &Programs, kernel_id: u32) -> RouteId {
        if !self.by_kernel_id.contains_key(&kernel_id) && !self.draining.contains(&kernel_id) {
            self.read_names(programs);
        }
        self.names.intern(self.name_of(kernel_id).into())
    }

    /// The parent's number if this route is a class of status, and otherwise its own. The routes of one
    /// family lose their numbers together.
    fn family_of(&self, kernel_id: u32) -> u32 {
        let key = self.by_kernel_id.get(&kernel_id).and_then(|route| route.key);
        key.filter(|key| key.status_class != 0).map_or(kernel_id, |key| key.parent.into())
    }

    /// Notes what a route's requests cost in the window that is closing.
    pub fn note_cost(&mut self, kernel_id: u32, cpu_ns: u64) {
        self.standings.add(self.family_of(kernel_id), cpu_ns);
    }

    /// Returns the numbers that were taken back and that no request in flight carries any more.
    pub fn find_drained(&self, programs: &Programs) -> Vec<u32> {
        let carried = if self.draining.is_empty() { BTreeSet::new() } else { routes_in_flight(programs) };
        self.draining.iter().copied().filter(|id| !carried.contains(id)).collect()
    }

    /// Lets BPF give out the `drained` numbers, and takes others back from routes that cost far less than the
    /// names that are waiting for one. Call this once the costs of the window (about a second) have been
    /// noted.
    pub fn make_room(&mut self, programs: &Programs, drained: &[u32]) {
        let maps = &programs.skeleton.maps;
        for id in drained {
            // The queue has room for every number.
            let _ = maps.cl_free_routes.update(&[], &id.to_ne_bytes(), MapFlags::ANY);
        }
        self.draining.retain(|id| !drained.contains(id));
        let has_room = programs.routes_used().load(SeqCst) < programs.load_options.routes
            || !self.draining.is_empty()
            || matches!(maps.cl_free_routes.lookup(&[], MapFlags::ANY), Ok(Some(_)));
        let key_of = |id| self.by_kernel_id.get(&id).and_then(|route| route.key);
        let can_fall = |id| key_of(id).is_some_and(|key| key.status_class == 0);
        for loser in self.standings.end_window(programs, |id| !has_room && can_fall(id)) {
            let family = self.by_kernel_id.keys().copied().filter(|&id| self.family_of(id) == loser);
            for id in Vec::from_iter(family) {
                let Some(Numbered { name, key: Some(key) }) = self.by_kernel_id.remove(&id) else { continue };
                let _ = maps.cl_routes.delete(key.as_bytes());
                self.retired.extend(self.names.forget(&name));
                self.draining.push(id);
            }
        }
    }
}
