//! Parses, narrows and writes a resctrl group's allocation, in the text form of the kernel's `schemata` file.

use std::collections::BTreeMap;

/// A group's values, by resource and then by domain. With code and data prioritisation (CDP), L3 is the two
/// resources `L3CODE` and `L3DATA`.
#[derive(Clone, Debug, PartialEq)]
pub struct Schemata(BTreeMap<String, BTreeMap<u32, String>>);

/// The most ways of L3 in one domain. A mask applies wherever a thread of its group runs, so narrowing every
/// domain would slow all of a many-threaded process, while only one domain is timed.
#[derive(Clone, Copy)]
pub struct WayLimit {
    pub domain: u32,
    pub ways: u32,
}

fn is_l3(resource: &str) -> bool {
    ["L3", "L3CODE", "L3DATA"].contains(&resource)
}

/// Reduces a mask to `ways` bits, taken from the low end of its longest run of ones. Intel refuses a mask
/// with gaps, and AMD accepts either kind.
fn narrow(mask: u64, ways: u32) -> u64 {
    if ways >= mask.count_ones() {
        return mask;
    }
    let (start, length) = (0..64)
        .rev()
        .map(|bit| (bit, (mask >> bit).trailing_ones()))
        .max_by_key(|&(_, length)| length)
        .unwrap_or_default();
    if ways <= length {
        return ((1 << ways) - 1) << start;
    }
    // The mask has gaps already, so this host allows them.
    (0..64).map(|bit| mask & 1 << bit).filter(|&bit| bit != 0).take(ways as usize).sum()
}

impl Schemata {
    /// Reads a `schemata` file, or a `size` file, which has the same form.
    pub fn parse(text: &str) -> Option<Schemata> {
        let domain = |pair: &str| {
            pair.split_once('=').and_then(|(id, value)| Some((id.trim().parse().ok()?, value.trim().into())))
        };
        let resource = |line: &str| {
            let (name, domains) = line.split_once(':')?;
            Some((name.trim().into(), domains.split(';').map(domain).collect::<Option<_>>()?))
        };
        text.lines().filter(|line| !line.trim().is_empty()).map(resource).collect::<Option<_>>().map(Schemata)
    }

    /// The value for L3 in a domain, or with CDP that for `L3DATA`. `radix` is 16 for a mask and 10 for a
    /// size.
    pub fn l3(&self, domain: u32, radix: u32) -> Option<u64> {
        u64::from_str_radix(self.0.get("L3").or(self.0.get("L3DATA"))?.get(&domain)?, radix).ok()
    }

    /// The text of this allocation under `limit`, with all else as it is.
    pub fn limited(&self, limit: Option<WayLimit>) -> String {
        let line = |(resource, domains): (&String, &BTreeMap<u32, String>)| {
            let pair = |(&id, value): (&u32, &String)| match (u64::from_str_radix(value, 16), limit) {
                (Ok(mask), Some(WayLimit { domain, ways })) if is_l3(resource) && id == domain => {
                    format!("{id}={:x}", narrow(mask, ways))
                }
                _ => format!("{id}={value}"),
            };
            format!("{resource}:{}\n", domains.iter().map(pair).collect::<Vec<_>>().join(";"))
        };
        self.0.iter().map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn one_domain_is_narrowed_whatever_the_padding_and_the_gaps_in_ids() {
        let actual =
            Schemata::parse("    MB:0=2048;4=  64\nL3CODE:0=ffff;4=0ff0\nL3DATA:0=ffff;4=00f0\n").unwrap();
        let narrowed = actual.limited(Some(WayLimit { domain: 4, ways: 2 }));
        assert_eq!(narrowed, "L3CODE:0=ffff;4=30\nL3DATA:0=ffff;4=30\nMB:0=2048;4=64\n");
        assert_eq!((actual.l3(4, 16), actual.l3(1, 16)), (Some(0xf0), None));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_narrower_mask_stays_inside_and_adds_no_gap(mask in 0u64..1 << 20, ways in 0u32..21) {
            let has_gap = |mask: u64| mask != 0 && (mask >> mask.trailing_zeros()).trailing_ones() != mask.count_ones();
            for mask in [mask, (mask.next_power_of_two() - 1) << 3] {
                let actual = narrow(mask, ways);
                prop_assert_eq!((actual & !mask, actual.count_ones()), (0, ways.min(mask.count_ones())));
                prop_assert!(has_gap(mask) || !has_gap(actual));
            }
        }
    }
}
