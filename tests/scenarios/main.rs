//! The shipped binary, run as users run it. A scenario whose needs this machine does not meet is a reported
//! skip.

mod agent;
mod browser;
mod budget;
mod builds;
mod compare;
mod containers;
mod domains;
mod errors;
mod events;
mod faults;
mod first_screen;
mod flamegraphs;
mod fleet;
mod hazards;
mod host;
mod import;
mod incidents;
mod integrations;
mod lua;
mod manual;
mod names;
mod needs;
mod nginx_builds;
mod outputs;
mod reliability;
mod requests;
mod resctrl;
mod routes;
mod sensitivity;
mod servers;
mod sockets;
mod stacks;
mod stalls;
mod stripped;
mod support;
mod tasks;
mod top;
mod traffic;
mod waits;
mod watch;
mod whole_host;

use libtest_mimic::{Arguments, Completion, Conclusion, Trial};
use needs::Need;
use std::process::Command;
use support::Desk;

/// How many scenarios run at once, of those that need not be alone. The lab pins its processes to two CPUs, which
/// three keep busy.
const SIDE_BY_SIDE: usize = 3;

pub struct Scenario {
    path: &'static str,
    needs: &'static [Need],
    run: fn(&Desk) -> anyhow::Result<()>,
}

impl Scenario {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches("scenarios::")
    }

    fn run_here(&self) -> anyhow::Result<()> {
        (self.run)(&Desk::new()?)
    }

    /// Threads would not do: one's fork can hold open a program that another has just written, which then can't start.
    fn run_in_child(&self) -> anyhow::Result<()> {
        let mut child = Command::new(std::env::current_exe()?);
        lab::output(child.args(["--test-threads", "1", "--quiet", "--exact", self.name()])).map(drop)
    }
}

/// Lists a module's scenarios, each with its needs.
#[macro_export]
macro_rules! scenarios {
    ($($name:ident: [$($need:ident),*]),* $(,)?) => {
        pub const ALL: &[$crate::Scenario] = &[$($crate::Scenario {
            path: concat!(module_path!(), "::", stringify!($name)),
            needs: &[$($crate::needs::Need::$need),*],
            run: $name,
        }),*];
    };
}

fn main() {
    // SAFETY: no other thread has started. Some distributions set this for every user, and no scenario may ask their servers.
    unsafe { std::env::remove_var("DEBUGINFOD_URLS") };
    let all = [
        // The longest comes first, so that others run beside it.
        manual::ALL,
        browser::ALL,
        budget::ALL,
        first_screen::ALL,
        incidents::ALL,
        top::ALL,
        compare::ALL,
        host::ALL,
        errors::ALL,
        events::ALL,
        flamegraphs::ALL,
        import::ALL,
        lua::ALL,
        stacks::ALL,
        names::ALL,
        outputs::ALL,
        requests::ALL,
        agent::ALL,
        fleet::ALL,
        traffic::ALL,
        sockets::ALL,
        tasks::ALL,
        stalls::ALL,
        waits::ALL,
        routes::ALL,
        builds::ALL,
        nginx_builds::ALL,
        stripped::ALL,
        servers::ALL,
        reliability::ALL,
        containers::ALL,
        domains::ALL,
        faults::ALL,
        hazards::ALL,
        resctrl::ALL,
        sensitivity::ALL,
        watch::ALL,
        whole_host::ALL,
        integrations::debuginfod::ALL,
        integrations::kubernetes::ALL,
        integrations::otlp::ALL,
        integrations::replicas::ALL,
    ];
    let (alone, sharing): (Vec<_>, Vec<_>) =
        all.into_iter().flatten().partition(|scenario| scenario.needs.contains(&Need::Alone));
    let arguments = Arguments::from_args();
    let usual = if Need::TwoCpus.unmet().is_none() { SIDE_BY_SIDE } else { 1 };
    let conclusions =
        [run(&arguments, alone, 1), run(&arguments, sharing, arguments.test_threads.unwrap_or(usual))];
    conclusions.iter().for_each(Conclusion::exit_if_failed);
}

fn run(arguments: &Arguments, scenarios: Vec<&'static Scenario>, at_once: usize) -> Conclusion {
    let trials = scenarios.into_iter().map(|scenario| {
        Trial::ignorable_test(scenario.name(), move || {
            if let Some(reason) = scenario.needs.iter().find_map(|need| need.unmet()) {
                return Ok(Completion::ignored_with(reason));
            }
            let outcome = if at_once == 1 { scenario.run_here() } else { scenario.run_in_child() };
            // The harness lists errors only at the end, which in a guest is a long way off.
            outcome.map_err(|error| format!("{error:#}")).inspect_err(|error| eprintln!("\n{error}"))?;
            Ok(Completion::Completed)
        })
    });
    libtest_mimic::run(&Arguments { test_threads: Some(at_once), ..arguments.clone() }, trials.collect())
}
