//! Parses `/proc/cpuinfo`, on x86 and on Arm.

use crate::model::CpuId;

/// The value on the first `name: value` line, which is the first CPU's. `/proc/meminfo` has the same form.
pub fn field<'t>(text: &'t str, name: &str) -> Option<&'t str> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}

/// The first CPU's identity.
pub fn cpu_id(text: &str) -> CpuId {
    let field = |name: &str| field(text, name);
    let number = |name| match field(name)?.strip_prefix("0x") {
        Some(hex) => u32::from_str_radix(hex, 16).ok(),
        None => field(name)?.parse().ok(),
    };
    CpuId {
        vendor: field("vendor_id").or(field("CPU implementer")).unwrap_or_default().into(),
        family: number("cpu family").unwrap_or(0),
        model: number("model").or(number("CPU part")).unwrap_or(0),
    }
}
