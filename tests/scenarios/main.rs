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

use libtest_mimic::{Arguments, Completion, Trial};
use needs::Need;
use support::Desk;

pub struct Scenario {
    name: &'static str,
    needs: &'static [Need],
    run: fn(&Desk) -> anyhow::Result<()>,
}

/// Lists a module's scenarios, each with its needs.
#[macro_export]
macro_rules! scenarios {
    ($($name:ident: [$($need:ident),*]),* $(,)?) => {
        pub const ALL: &[$crate::Scenario] = &[$($crate::Scenario {
            name: concat!(module_path!(), "::", stringify!($name)),
            needs: &[$($crate::needs::Need::$need),*],
            run: $name,
        }),*];
    };
}

fn main() {
    // SAFETY: no other thread has started. Some distributions set this for every user, and no scenario may ask their servers.
    unsafe { std::env::remove_var("DEBUGINFOD_URLS") };
    let mut arguments = Arguments::from_args();
    // The scenarios run one at a time, because each loads the machine and one's evictions would spoil
    // another's.
    arguments.test_threads = Some(1);
    let all = [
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
        manual::ALL,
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
    let trials = all.into_iter().flatten().map(|scenario| {
        Trial::ignorable_test(scenario.name.trim_start_matches("scenarios::"), || {
            if let Some(reason) = scenario.needs.iter().find_map(|need| need.unmet()) {
                return Ok(Completion::ignored_with(reason));
            }
            // The harness lists errors only at the end, which in a guest is a long way off.
            (scenario.run)(&Desk::new()?)
                .map_err(|error| format!("{error:#}"))
                .inspect_err(|error| eprintln!("\n{error}"))?;
            Ok(Completion::Completed)
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit();
}
