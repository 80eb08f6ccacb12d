//! Encodes events for `perf_event_open`, from perf's own syntax: `page-faults`, `rdc43`,
//! `cpu/event=0x43,umask=0xdc/u` or `msr/tsc/`.

use super::Machine;
use crate::model::{Event, Unsupported, did_you_mean, units::parse_ranges};
use perf_event_open_sys::bindings as sys;

pub const NO_PMU: &str = "this host has no hardware PMU, as in most virtual machines";
const DEVICES: &str = "sys/bus/event_source/devices";

/// The events that perf knows by name on every CPU, each with its type of PMU and its number.
const GENERIC_EVENTS: [(&str, u32, u32); 18] = [
    ("cpu-cycles", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_CPU_CYCLES),
    ("cycles", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_CPU_CYCLES),
    ("instructions", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_INSTRUCTIONS),
    ("cache-references", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_CACHE_REFERENCES),
    ("cache-misses", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_CACHE_MISSES),
    ("branches", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
    ("branch-misses", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_BRANCH_MISSES),
    ("ref-cycles", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_REF_CPU_CYCLES),
    ("cpu-clock", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CPU_CLOCK),
    // We count by CPU and only while the target runs, so `task-clock` is the same as `cpu-clock`.
    ("task-clock", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CPU_CLOCK),
    ("page-faults", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS),
    ("faults", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS),
    ("minor-faults", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS_MIN),
    ("major-faults", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ),
    ("context-switches", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CONTEXT_SWITCHES),
    ("cs", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CONTEXT_SWITCHES),
    ("cpu-migrations", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CPU_MIGRATIONS),
    ("alignment-faults", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_ALIGNMENT_FAULTS),
];

/// The part of `perf_event_attr` that says what to count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoding {
    pub pmu_type: u32,
    /// The fields `config`, `config1` and `config2`.
    pub config: [u64; 3],
    pub exclude_user: bool,
    pub exclude_kernel: bool,
    pub precise: u8,
    /// Whether the event takes one of the core PMU's counters.
    pub on_core: bool,
    /// Whether the event is from `ibs_op`, AMD's instruction-based sampling.
    pub ibs: bool,
}

#[derive(Debug, PartialEq)]
pub enum SpecError {
    /// The name is not one that perf knows.
    UnknownName,
    Malformed(String),
    /// The event is well formed, and this host does not have it.
    Absent(Unsupported),
}

pub fn generic_names() -> impl Iterator<Item = &'static str> {
    GENERIC_EVENTS.iter().map(|&(name, ..)| name)
}

impl Encoding {
    pub fn is_clock(&self) -> bool {
        self.pmu_type == sys::PERF_TYPE_SOFTWARE && self.config[0] == u64::from(sys::PERF_COUNT_SW_CPU_CLOCK)
    }

    /// A caveat for an event whose samples the hardware filters, so that they can't be scaled to a count of
    /// events. `spelling` is the event in perf's syntax.
    pub fn bias(&self, spelling: &str) -> Option<String> {
        // `config1` holds the least latency that is kept, and bit 16 of IBS's `config` keeps only misses of
        // L3.
        let threshold = self.config[1] & 0xffff;
        if self.ibs && (self.config[0] >> 16 & 1 != 0 || threshold != 0) {
            return Some(format!(
                "the hardware filters these samples and restarts its period at each one that it drops, so they are {}",
                Event::FILTERED
            ));
        }
        spelling.contains("ldlat").then(|| format!("the hardware picks loads at random and keeps those of over {threshold} cycles, so samples are {}", Event::FILTERED))
    }

    pub fn is_software(&self) -> bool {
        self.pmu_type == sys::PERF_TYPE_SOFTWARE
    }
}

impl Machine {
    pub fn pmus(&self) -> Vec<String> {
        self.names_in(DEVICES)
    }

    pub fn pmu_file(&self, pmu: &str, file: &str) -> Option<String> {
        self.read(&format!("{DEVICES}/{pmu}/{file}"))
    }

    /// The PMU that `cpu/…/` means here.
    pub fn core_pmu(&self) -> Option<String> {
        self.pmus().into_iter().find(|pmu| pmu == "cpu" || pmu == "cpu_core" || pmu.starts_with("armv"))
    }

    pub fn encode(&self, spec: &str) -> Result<Encoding, SpecError> {
        let (mut encoding, modifiers) = match spec.split('/').collect::<Vec<_>>()[..] {
            [pmu, terms, modifiers] => (self.encode_terms(pmu, terms)?, modifiers),
            [_] => {
                let (name, modifiers) = spec.split_once(':').unwrap_or((spec, ""));
                (encode_name(name)?, modifiers)
            }
            _ => return Err(SpecError::Malformed("write a PMU's event as `pmu/term=value,…/`".into())),
        };
        let modifiers = modifiers.trim_start_matches(':');
        if modifiers.contains(|c| !"ukp".contains(c)) || modifiers.matches('p').count() > 3 {
            return Err(SpecError::Malformed("the modifiers are u, k, and p up to three times".into()));
        }
        encoding.exclude_kernel = modifiers.contains('u') && !modifiers.contains('k');
        encoding.exclude_user = modifiers.contains('k') && !modifiers.contains('u');
        encoding.precise = modifiers.matches('p').count() as u8;
        if encoding.on_core && self.core_pmu().is_none() {
            return Err(no_pmu());
        }
        Ok(encoding)
    }

    fn encode_terms(&self, pmu: &str, terms: &str) -> Result<Encoding, SpecError> {
        let core = self.core_pmu();
        let pmu = if pmu == "cpu" { core.as_deref().ok_or_else(no_pmu)? } else { pmu };
        let pmu_type = self.pmu_file(pmu, "type").and_then(|text| text.parse().ok());
        let absent = || {
            core.as_ref().map_or_else(no_pmu, |_| {
                SpecError::Absent(Unsupported::because(format!("this host has no `{pmu}` PMU")))
            })
        };
        let on_core = core.as_deref() == Some(pmu);
        let mut encoding = Encoding {
            pmu_type: pmu_type.ok_or_else(absent)?,
            on_core,
            ibs: pmu == "ibs_op",
            ..Encoding::default()
        };
        for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
            let alias = self.pmu_file(pmu, &format!("events/{term}"));
            for term in alias.as_deref().unwrap_or(term).split(',') {
                self.apply_term(pmu, term, &mut encoding.config)?;
            }
        }
        Ok(encoding)
    }

    /// Sets one term's bits. A format file reads like `config:0-7,32-35`: the value's bits go to those
    /// positions, lowest first.
    fn apply_term(&self, pmu: &str, term: &str, config: &mut [u64; 3]) -> Result<(), SpecError> {
        const CONFIG_FIELDS: [&str; 3] = ["config", "config1", "config2"];
        let (key, text) = term.split_once('=').unwrap_or((term, "1"));
        let value = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
        let value = value.map_err(|_| SpecError::Malformed(format!("`{text}` is not a number")))?;
        let whole_field = CONFIG_FIELDS.contains(&key).then(|| format!("{key}:0-63"));
        let format = whole_field.or_else(|| self.pmu_file(pmu, &format!("format/{key}")));
        let location = format.as_deref().and_then(|format| {
            let (word, bits) = format.split_once(':')?;
            Some((CONFIG_FIELDS.iter().position(|name| *name == word)?, parse_ranges(bits)?))
        });
        let Some((word, bits)) = location else {
            let known =
                ["format", "events"].map(|dir| self.names_in(&format!("{DEVICES}/{pmu}/{dir}"))).concat();
            return Err(SpecError::Absent(Unsupported::new(
                format!("the `{pmu}` PMU has no `{key}`"),
                did_you_mean(key, known),
            )));
        };
        if value.checked_shr(bits.len() as u32).is_some_and(|rest| rest != 0) {
            return Err(SpecError::Malformed(format!(
                "{text} does not fit the {} bits of `{key}`",
                bits.len()
            )));
        }
        for (from, to) in bits.into_iter().filter(|&to| to < 64).enumerate() {
            config[word] = config[word] & !(1 << to) | (value >> from & 1) << to;
        }
        Ok(())
    }
}

fn no_pmu() -> SpecError {
    SpecError::Absent(Unsupported::because(NO_PMU))
}

fn encode_name(name: &str) -> Result<Encoding, SpecError> {
    let generic = GENERIC_EVENTS
        .iter()
        .find(|(known, ..)| *known == name)
        .map(|&(_, pmu_type, config)| (pmu_type, config.into()));
    let raw = || {
        let hex = name.strip_prefix('r')?;
        Some((sys::PERF_TYPE_RAW, u64::from_str_radix(hex.trim_start_matches("0x"), 16).ok()?))
    };
    let (pmu_type, config) = generic.or_else(raw).ok_or(SpecError::UnknownName)?;
    let on_core = pmu_type != sys::PERF_TYPE_SOFTWARE;
    Ok(Encoding { pmu_type, config: [config, 0, 0], on_core, ..Encoding::default() })
}
