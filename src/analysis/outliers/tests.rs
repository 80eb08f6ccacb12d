//! Tests the search for outliers on simulated fleets, with and without a planted fault.

use super::*;
use crate::simulation::{SLOW_VENDOR, fleet};

/// Each outlier, as `label=value`.
fn named(found: &Outliers) -> Vec<String> {
    found
        .fleets
        .iter()
        .flat_map(|peers| peers.groups.iter().chain(&peers.single_hosts))
        .map(|outlier| format!("{}={}", outlier.label, outlier.value))
        .collect()
}

#[test]
fn a_slow_vendor_is_named_with_its_fabric_clock() {
    let found = Outliers::among(&fleet(2000, 1, 1.07), 1.02);
    assert_eq!(named(&found), [format!("vendor={SLOW_VENDOR}")]);
    let vendor = &found.fleets[0].groups[0];
    assert!((vendor.ratio.value - 1.07).abs() < 0.005 && found.fleets[0].simulated, "{:?}", vendor.ratio);
    let apart: Vec<_> = vendor
        .set_apart_by
        .iter()
        .map(|found| (&*found.label, &*found.value, found.others.as_deref()))
        .collect();
    assert_eq!(apart, [("fabric_mhz", "1333", Some("1467"))]);
}

#[test]
fn a_healthy_fleet_has_no_outliers_whatever_its_loads_and_mixes() {
    let quiet =
        (0..20).filter(|&seed| named(&Outliers::among(&fleet(2000, seed, 1.0), 1.02)).is_empty()).count();
    println!("{quiet} of 20 name nothing");
    assert!(quiet >= 19);
}

#[test]
fn one_slow_host_is_named_and_a_lone_host_is_left_out() {
    let mut hosts = fleet(300, 2, 1.0);
    for route in hosts[7].windows.iter_mut().flat_map(|window| window.routes.values_mut()) {
        route.cpu_ns =
            crate::model::Histogram::from_sparse(route.cpu_ns.sum() * 5 / 4, route.cpu_ns.sparse());
    }
    assert_eq!(named(&Outliers::among(&hosts, 1.02)), [format!("host={}", hosts[7].meta.host.name)]);
    assert_eq!(Outliers::among(&hosts[..1], 1.02).fleets[0].hosts_left_out, 1);
}
