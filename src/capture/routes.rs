//! The kernel numbers routes as it meets them. A recording numbers those that it uses.

use super::programs::Programs;
use crate::model::Interner;
use libbpf_rs::{MapCore, MapFlags};
use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

const OTHER: u32 = 0;

pub struct Routes {
    by_kernel_id: HashMap<u32, String>,
    pub names: Interner<String>,
}

impl Routes {
    pub fn new(programs: &Programs) -> Routes {
        programs.routes_used().store(OTHER + 1, SeqCst);
        Routes { by_kernel_id: HashMap::from([(OTHER, "(other)".into())]), names: Interner::default() }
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

    pub fn index(&mut self, programs: &Programs, kernel_id: u32) -> u32 {
        if !self.by_kernel_id.contains_key(&kernel_id) {
            let map = &programs.skeleton.maps.cl_routes;
            for key in map.keys() {
                let Ok(Some(id)) = map.lookup(&key, MapFlags::ANY) else { continue };
                let text = key.split(|&byte| byte == 0).next().unwrap_or_default();
                self.by_kernel_id
                    .insert(bytemuck::pod_read_unaligned(&id), String::from_utf8_lossy(text).into());
            }
        }
        self.names.intern(self.by_kernel_id.get(&kernel_id).unwrap_or(&self.by_kernel_id[&OTHER]).clone())
    }
}
