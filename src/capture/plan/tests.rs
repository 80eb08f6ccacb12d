//! Tests the exact perf attributes and groups that are planned for each CPU family, against a mock of its
//! sysfs.

use super::*;
use crate::testing::write_tree;

const AMD: &[(&str, &str)] = &[
    ("cpu/type", "4"),
    ("cpu/format/event", "config:0-7,32-35"),
    ("cpu/format/umask", "config:8-15"),
    ("ibs_op/type", "11"),
    ("ibs_op/format/cnt_ctl", "config:19"),
    ("ibs_op/format/l3missonly", "config:16"),
];
const INTEL: &[(&str, &str)] = &[
    ("cpu/type", "4"),
    ("cpu/format/event", "config:0-7"),
    ("cpu/format/umask", "config:8-15"),
    ("cpu/format/cmask", "config:24-31"),
    ("cpu/format/ldlat", "config1:0-15"),
    ("cpu/events/mem-loads-aux", "event=0x03,umask=0x82"),
];
const ARM: &[(&str, &str)] = &[("armv8_pmuv3_0/type", "8"), ("armv8_pmuv3_0/format/event", "config:0-15")];

fn x86(vendor: &str, family: u32, model: u32) -> String {
    format!("vendor_id : {vendor}\ncpu family : {family}\nmodel : {model}\n")
}

fn plan_with(cpuinfo: &str, pmus: &[(&str, &str)], wanted: &EventOptions, try_open: TryOpen) -> Plan {
    let dir = tempfile::tempdir().unwrap();
    write_tree(dir.path(), [("proc/cpuinfo", cpuinfo), ("proc/sys/kernel/nmi_watchdog", "1")]);
    write_tree(&dir.path().join("sys/bus/event_source/devices"), pmus.iter().copied());
    Plan::make(&Machine::at(dir.path()), &Profiles::load(None).unwrap(), wanted, try_open).unwrap()
}

/// Formats each event as `type:config`, followed by each other field that is set. All but the type are in
/// hex.
fn format_attrs(attrs: Vec<Attr>) -> String {
    let format_one = |attr: &Attr| {
        assert_eq!(
            attr.exclude_user()
                | attr.exclude_kernel()
                | attr.exclude_hv()
                | attr.exclude_guest()
                | attr.inherit(),
            0
        );
        let fields = [
            ("config1", attr.config1),
            ("period", attr.sample_period),
            ("fields", attr.sample_type),
            ("precise", attr.precise_ip()),
            ("freq", attr.freq()),
            ("pinned", attr.pinned()),
        ];
        let set =
            fields.iter().filter(|field| field.1 != 0).map(|(name, value)| format!(",{name}={value:x}"));
        format!("{}:{:x}{}", attr.type_, attr.config, set.collect::<String>())
    };
    attrs.iter().map(format_one).collect::<Vec<_>>().join(" ")
}

/// Formats the default plan: the samplers other than CPU time, then the groups of counters. `~` marks a
/// multiplexed group.
fn default_plan(cpuinfo: &str, pmus: &[(&str, &str)]) -> Vec<String> {
    let plan = plan_with(cpuinfo, pmus, &EventOptions::default(), &|_| Ok(()));
    assert_eq!(format_attrs(plan.samplers[0].attrs()), "1:0,period=63,freq=1");
    let groups = plan.groups.iter().map(|group| {
        format!("{}{}", if group.is_multiplexed { "~" } else { "" }, format_attrs(group.attrs()))
    });
    plan.samplers[1..].iter().map(|sampler| format_attrs(sampler.attrs())).chain(groups).collect()
}

const IBS: &str = "11:80000,period=100000,fields=400";

#[test]
fn zen_2_and_3_fit_five_counters() {
    let plan = |family, model| default_plan(&x86("AuthenticAMD", family, model), AMD);
    assert_eq!(plan(0x17, 0x31), ["4:5843,period=4e2b", IBS, "0:0,pinned=1 0:1 4:5843 4:4843"]);
    assert_eq!(plan(0x19, 0x01), ["4:5c43,period=4e2b", IBS, "0:0,pinned=1 0:1 4:5c43 4:4843"]);
}

#[test]
fn zen_4_and_5_keep_cycles_and_alternate_the_rest() {
    let expected = [
        "4:dc43,period=4e2b",
        IBS,
        "0:0,pinned=1",
        "~0:1,pinned=1 4:dc43 4:4843",
        "~4:100001ea0,pinned=1 4:2d6 4:a2d6",
    ];
    for (family, model) in [(0x19, 0x11), (0x19, 0xa0), (0x1a, 0x02), (0x1a, 0x11)] {
        assert_eq!(default_plan(&x86("AuthenticAMD", family, model), AMD), expected);
    }
}

#[test]
fn an_experiment_on_zen_5_counts_fills_in_every_window() {
    let wanted = EventOptions { cache_work: CacheWork::Experiment, ..EventOptions::default() };
    let plan = plan_with(&x86("AuthenticAMD", 0x1a, 0x11), AMD, &wanted, &|_| Ok(()));
    let (group, counter) = plan.counters().nth(plan.fill_meter().unwrap() as usize - 1).unwrap();
    assert_eq!((plan.events[counter.event].name.as_str(), group.is_multiplexed), (Event::L3_FILLS, false));
}

#[test]
fn intel_samples_with_pebs_and_sapphire_rapids_leads_with_its_auxiliary_event() {
    let latency = "4:1cd,config1=1e,period=7d3,fields=1008028,precise=2";
    let (old_stalls, new_stalls, latency_with_leader) =
        ("~4:60006a3,pinned=1", "~4:9000947,pinned=1", format!("4:8203 {latency}"));
    for (model, latency, stalls) in [
        (0x55, latency, old_stalls),
        (0x6a, latency, old_stalls),
        (0x8f, &latency_with_leader, new_stalls),
        (0xcf, &latency_with_leader, new_stalls),
        (0xad, latency, new_stalls),
    ] {
        let expected = [
            "4:20d1,period=4e2b,fields=1008028,precise=2",
            latency,
            "0:0,pinned=1 0:1",
            "~4:20d1,pinned=1",
            stalls,
        ];
        assert_eq!(default_plan(&x86("GenuineIntel", 6, model), INTEL), expected, "{model:#x}");
    }
}

#[test]
fn neoverse_has_misses_and_no_latency() {
    let plan = |part| default_plan(&format!("CPU implementer : 0x41\nCPU part : {part}\n"), ARM);
    assert_eq!(plan("0xd0c"), ["8:37,period=4e2b", "0:0,pinned=1 0:1 8:37 8:17"]);
    assert_eq!(plan("0xd4f"), ["8:37,period=4e2b", "0:0,pinned=1 0:1 8:37 8:17 8:4005"]);
}

#[test]
fn an_unknown_cpu_gets_the_safe_events_and_a_reason_for_the_rest() {
    let zen6 = x86("AuthenticAMD", 0x1a, 0x50);
    assert_eq!(default_plan(&zen6, AMD), ["0:0,pinned=1 0:1"]);
    let plan = plan_with(&zen6, AMD, &EventOptions::default(), &|_| Ok(()));
    assert!(
        plan.events[1].name == "l3-misses"
            && plan.events[1].unavailable.as_ref().unwrap().cause.contains("no encoding")
    );
}

#[test]
fn filtered_ibs_says_that_it_is_no_count_and_keeps_to_the_hardwares_periods() {
    let wanted = EventOptions {
        sample: vec!["l3-miss-latency".into(), "mem-latency".into()],
        rate: Some(Rate::Period(1001)),
        ..EventOptions::default()
    };
    let plan = plan_with(&x86("AuthenticAMD", 0x1a, 0x11), AMD, &wanted, &|_| Ok(()));
    assert_eq!(format_attrs(plan.samplers[1].attrs()), "11:90000,period=3e0,fields=400");
    assert!(plan.events[1].caveats[0].contains("no count of misses"));
    assert!(plan.events[2].unavailable.as_ref().unwrap().cause.contains("one IBS event"));
}

#[test]
fn a_taken_pmu_is_reported_and_leaves_cpu_time() {
    let busy = |attrs: &[Attr]| {
        if attrs[0].type_ == 1 {
            Ok(())
        } else {
            Err(perf::explain(&std::io::Error::from_raw_os_error(libc::EBUSY)))
        }
    };
    let plan = plan_with(&x86("AuthenticAMD", 0x19, 0x01), AMD, &EventOptions::default(), &busy);
    assert_eq!((plan.samplers.len(), plan.groups.len()), (1, 0));
    assert!(plan.events[1..].iter().all(|event| event.unavailable.as_ref().unwrap().cause.contains("taken")));
}
