//! Decodes a memory sample's fields into the access's address, latency and source in the memory hierarchy.
//! Live capture and the import of `perf.data` share this module.

mod data_source;
pub mod ibs;

use crate::model::{Access, CpuId};

/// A sample's fields as the kernel gives them, with zero for one that it left unset.
#[derive(Default)]
pub struct Fields<'s> {
    pub address: u64,
    /// The sample's `PERF_SAMPLE_WEIGHT`, which for a load is its latency.
    pub weight: u32,
    /// The sample's `union perf_mem_data_src`.
    pub data_source: u64,
    /// The raw record of an op sample from AMD's Instruction-Based Sampling (IBS).
    pub ibs: Option<&'s [u8]>,
}

/// Decodes the IBS registers if there are any, and otherwise the kernel's generic fields. Returns `None` if
/// the sample says nothing of an access.
pub fn access(fields: &Fields, cpu: &CpuId) -> Option<Access> {
    let access = fields.ibs.and_then(|raw| ibs::decode(raw, cpu)).unwrap_or_else(|| {
        let is_load = data_source::is_load(fields.data_source);
        Access {
            address: Some(fields.address).filter(|&address| address != 0),
            latency: Some(fields.weight).filter(|&weight| weight != 0 && is_load),
            source: data_source::source(fields.data_source).filter(|_| is_load),
            region: None,
        }
    });
    (access != Access::default()).then_some(access)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_defaults_are_no_access_and_a_fault_has_only_an_address() {
        let unset = Fields { data_source: 0x1e_0508_0021, ..Fields::default() };
        assert_eq!(access(&unset, &CpuId::default()), None);
        let fault = access(&Fields { address: 4096, ..unset }, &CpuId::default());
        assert_eq!(fault, Some(Access { address: Some(4096), ..Access::default() }));
    }
}
