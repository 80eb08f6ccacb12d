//! The kernel numbers routes as it meets them. A recording numbers those that it uses.

use super::programs::{Programs, types};
use crate::model::{Interner, RouteId, RouteRule};
use libbpf_rs::{MapCore, MapFlags};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;

/// The kernel's number for the route `(other)`.
const OTHER: u32 = 0;
/// This is `MAX_ROUTES` in `bpf/records.h`, without `(other)`.
const MOST_ROUTES: u32 = 1024;

/// How requests are divided into routes.
#[derive(Default)]
pub struct RouteOptions {
    pub max_routes: u32,
    pub rules: Vec<RouteRule>,
    pub by_status: bool,
}

impl RouteOptions {
    /// The most routes that can have a name of their own. Each rule has one, beside `max_routes`.
    pub fn most_named(&self) -> u32 {
        (self.max_routes + self.rules.len() as u32).min(MOST_ROUTES)
    }
}

pub struct Routes {
    by_kernel_id: HashMap<u32, String>,
    pub names: Interner<String, RouteId>,
}

impl Routes {
    pub fn new(programs: &mut Programs, options: &RouteOptions) -> Routes {
        fn padded<const N: usize>(text: &str) -> [u8; N] {
            std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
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

    /// The kernel's number for a route that a site always has.
    pub fn fixed(&mut self, programs: &Programs, name: &str) -> u32 {
        if let Some((&id, _)) = self.by_kernel_id.iter().find(|(_, known)| *known == name) {
            return id;
        }
        let id = programs.routes_used().fetch_add(1, SeqCst);
        if id >= programs.shape.routes {
            return OTHER;
        }
        self.by_kernel_id.insert(id, name.into());
        id
    }

    /// The recording's number for a route. It reads the names of new routes from the kernel's table.
    pub fn index(&mut self, programs: &Programs, kernel_id: u32) -> RouteId {
        if !self.by_kernel_id.contains_key(&kernel_id) {
            let map = &programs.skeleton.maps.cl_routes;
            let entry = |key: Vec<u8>| {
                Some((bytemuck::pod_read_unaligned::<u32>(&map.lookup(&key, MapFlags::ANY).ok()??), key))
            };
            // A route is numbered before the status classes that divide it.
            for (id, key) in map.keys().filter_map(entry).collect::<BTreeMap<_, _>>() {
                let name = match key[..] {
                    // The key of a status class is a zero byte, the class, and at offset 4 its route's number.
                    [0, class, ..] => {
                        let whole = self.by_kernel_id.get(&bytemuck::pod_read_unaligned(&key[4..8]));
                        format!("{} {class}xx", whole.unwrap_or(&self.by_kernel_id[&OTHER]))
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
