//! Names routes, and maps BPF's numbers for them to the recording's.
//!
//! A route is a class of requests whose costs are added up together, usually by path. BPF numbers routes as
//! it meets them, and a recording numbers only those that it uses.

use super::programs::{Programs, types};
use crate::model::{Interner, RouteId, RouteRule};
use libbpf_rs::{MapCore, MapFlags};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;

/// BPF's number for `(other)`, the route of the requests that get no route of their own.
const OTHER: u32 = 0;
/// The most named routes, which is `MAX_ROUTES` in `bpf/shared/limits.h` less one for `(other)`.
const MAX_NAMED_ROUTES: u32 = 1024;

/// How requests are divided into routes.
#[derive(Default)]
pub struct RouteOptions {
    pub max_routes: u32,
    pub rules: Vec<RouteRule>,
    /// Whether each route is divided by the class of HTTP status, such as 2xx.
    pub by_status: bool,
}

impl RouteOptions {
    /// The most routes that can have a name of their own. Each rule has one, beside `max_routes`.
    pub fn most_named(&self) -> u32 {
        (self.max_routes + self.rules.len() as u32).min(MAX_NAMED_ROUTES)
    }
}

pub struct Routes {
    by_kernel_id: HashMap<u32, String>,
    pub names: Interner<String, RouteId>,
}

impl Routes {
    pub fn new(programs: &mut Programs, options: &RouteOptions) -> Routes {
        fn padded<const N: usize>(text: &str) -> [u8; N] {
            std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
        }
        let &RouteOptions { ref rules, by_status, .. } = options;
        programs.routes_used().store(OTHER + 1, SeqCst);
        programs.by_status().store(by_status.into(), SeqCst);
        programs.rules_need_host().store(rules.iter().any(|rule| !rule.host.is_empty()).into(), SeqCst);
        let mut routes =
            Routes { by_kernel_id: HashMap::from([(OTHER, "(other)".into())]), names: Interner::default() };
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
        if let Some((&id, _)) = self.by_kernel_id.iter().find(|(_, known)| *known == name) {
            return id;
        }
        let id = programs.routes_used().fetch_add(1, SeqCst);
        if id >= programs.load_options.routes {
            return OTHER;
        }
        self.by_kernel_id.insert(id, name.into());
        id
    }

    /// Returns the recording's number for the route that BPF numbers `kernel_id`. The names of new routes are
    /// read from the BPF map.
    pub fn index(&mut self, programs: &Programs, kernel_id: u32) -> RouteId {
        if !self.by_kernel_id.contains_key(&kernel_id) {
            let map = &programs.skeleton.maps.cl_routes;
            let entry = |key: Vec<u8>| {
                Some((bytemuck::pod_read_unaligned::<u32>(&map.lookup(&key, MapFlags::ANY).ok()??), key))
            };
            // A route is numbered before the status classes that divide it.
            for (id, key) in map.keys().filter_map(entry).collect::<BTreeMap<_, _>>() {
                let name = match key[..] {
                    // The key of a status class is a zero byte, the class, and at offset 4 its route's
                    // number.
                    [0, class, ..] => {
                        let undivided = self.by_kernel_id.get(&bytemuck::pod_read_unaligned(&key[4..8]));
                        format!("{} {class}xx", undivided.unwrap_or(&self.by_kernel_id[&OTHER]))
                    }
                    _ => String::from_utf8_lossy(key.split(|&byte| byte == 0).next().unwrap_or_default())
                        .into(),
                };
                self.by_kernel_id.insert(id, name);
            }
        }
        self.names.intern(self.by_kernel_id.get(&kernel_id).unwrap_or(&self.by_kernel_id[&OTHER]).clone())
    }
}
