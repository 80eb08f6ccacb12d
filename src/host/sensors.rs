//! Reads the CPUs' clock frequency, power and temperature, once for each window (about a second) of a
//! recording.

use super::Machine;
use super::hsmp::{Hsmp, Port, Query};
use crate::model::Conditions;

/// How many CPUs' frequencies are read at a time. Reading every CPU of a large host each second would add to
/// our overhead, so the CPUs take turns.
const CPUS_AT_ONCE: usize = 8;

/// The RAPL energy counter of one CPU package.
struct EnergyCounter {
    file: String,
    wraps_at_uj: u64,
    last_uj: u64,
}

pub struct Sensors {
    machine: Machine,
    /// The sysfs file that gives each CPU's frequency, in the order in which they take turns.
    frequency_files: Vec<String>,
    packages: Vec<EnergyCounter>,
    /// AMD's management port with the number of sockets. It gives the power where there is no energy counter.
    hsmp: Option<(Hsmp, u16)>,
    /// The hwmon files that give the CPUs' temperatures.
    temperature_files: Vec<String>,
}

impl Sensors {
    pub fn open(machine: &Machine, sockets: Option<u32>) -> Sensors {
        let number = |path: &str| machine.read(path)?.parse::<u64>().ok();
        let devices_named = |class: &str, wanted: fn(&str) -> bool| {
            let dirs = machine.names_in(&format!("sys/class/{class}")).into_iter();
            let dirs = dirs.map(|dir| format!("sys/class/{class}/{dir}"));
            dirs.filter(|dir| machine.read(&format!("{dir}/name")).is_some_and(|name| wanted(&name)))
                .collect::<Vec<_>>()
        };
        let package = |dir: &String| {
            let file = format!("{dir}/energy_uj");
            Some(EnergyCounter {
                last_uj: number(&file)?,
                wraps_at_uj: number(&format!("{dir}/max_energy_range_uj"))?,
                file,
            })
        };
        let clock = |cpu| format!("sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_cur_freq");
        let mut frequency_files: Vec<_> = machine.online_cpus().into_iter().map(clock).collect();
        frequency_files.retain(|file| machine.path(file).exists());
        fastrand::shuffle(&mut frequency_files);
        // Intel's `intel-rapl-mmio` shows the same package a second time.
        let zones = devices_named("powercap", |name| name.starts_with("package"));
        let chips = devices_named("hwmon", |name| ["k10temp", "coretemp"].contains(&name));
        let hsmp = Hsmp::open(machine);
        Sensors {
            machine: machine.clone(),
            frequency_files,
            packages: zones.iter().filter(|dir| !dir.contains("mmio")).filter_map(package).collect(),
            hsmp: hsmp.ask(0, Query::Power).ok().map(|_| (hsmp, sockets.unwrap_or(1) as u16)),
            temperature_files: chips.iter().map(|dir| format!("{dir}/temp1_input")).collect(),
        }
    }

    /// The conditions since the last call, which was `duration_ns` ago.
    pub fn take(&mut self, duration_ns: u64) -> Conditions {
        let number = |path: &String| self.machine.read(path)?.parse::<u64>().ok();
        let count = self.frequency_files.len().min(CPUS_AT_ONCE);
        self.frequency_files.rotate_left(count);
        let khz: Vec<u64> = self.frequency_files[..count].iter().filter_map(number).collect();
        let used_uj = |package: &mut EnergyCounter| {
            let (now, before) = (number(&package.file)?, package.last_uj);
            package.last_uj = now;
            now.checked_sub(before).or_else(|| Some(package.wraps_at_uj.checked_sub(before)? + now))
        };
        let microjoules =
            self.packages.iter_mut().map(used_uj).reduce(|all, more| Some(all? + more?)).flatten();
        let by_hsmp = || {
            let (hsmp, sockets) = self.hsmp.as_ref()?;
            (0..*sockets).map(|socket| Some(f64::from(hsmp.ask(socket, Query::Power).ok()?[0]) / 1e3)).sum()
        };
        Conditions {
            mhz: (!khz.is_empty()).then(|| khz.iter().sum::<u64>() as f64 / khz.len() as f64 / 1e3),
            watts: microjoules
                .filter(|_| duration_ns > 0)
                .map(|used_uj| used_uj as f64 * 1e3 / duration_ns as f64)
                .or_else(by_hsmp),
            celsius: self
                .temperature_files
                .iter()
                .filter_map(number)
                .max()
                .map(|millidegrees| millidegrees as f64 / 1e3),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::write_tree;

    #[test]
    fn energy_wraps_and_an_absent_sensor_is_not_zero() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine::at(root.path());
        assert_eq!(Sensors::open(&machine, None).take(1), Conditions::default());

        write_tree(
            &root.path().join("sys"),
            [
                ("devices/system/cpu/online", "0-1"),
                ("devices/system/cpu/cpu0/cpufreq/scaling_cur_freq", "2000000"),
                ("devices/system/cpu/cpu1/cpufreq/scaling_cur_freq", "3000000"),
                ("class/powercap/intel-rapl:0/name", "package-0"),
                ("class/powercap/intel-rapl:0/energy_uj", "900000000"),
                ("class/powercap/intel-rapl:0/max_energy_range_uj", "1000000000"),
                ("class/hwmon/hwmon0/name", "nvme"),
                ("class/hwmon/hwmon0/temp1_input", "99000"),
                ("class/hwmon/hwmon1/name", "k10temp"),
                ("class/hwmon/hwmon1/temp1_input", "61500"),
            ],
        );
        let mut sensors = Sensors::open(&machine, Some(1));
        write_tree(root.path(), [("sys/class/powercap/intel-rapl:0/energy_uj", "380000000")]);
        assert_eq!(
            sensors.take(2_000_000_000),
            Conditions { mhz: Some(2500.0), watts: Some(240.0), celsius: Some(61.5) }
        );
    }
}
