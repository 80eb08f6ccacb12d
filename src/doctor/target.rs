//! Runs the checks of `cachelens doctor -p`, which say what a recording of one process would give.

use super::check::Check;
use crate::capture::{Following, preview};
use crate::model::{Accounting, Pid, Unsupported};
use crate::profiles::Profiles;
use anyhow::Result;
use std::path::PathBuf;

/// The fix for what can't be measured without USDT probes in the proxy's own source.
const MARKS: &str = "add the USDT marks of the manual's page on proxies";

fn describe(accounting: Accounting) -> &'static str {
    match accounting {
        Accounting::Uprobes => "followed with uprobes",
        Accounting::Sockets => "followed at its sockets",
        Accounting::Tasks => "followed by its async tasks, with no symbols",
        Accounting::Traffic => "followed by its traffic alone, so each route's cost is an estimate",
    }
}

fn check_requests(program: &str, found: Following) -> Vec<Check> {
    let detail = format!("{} ({program}), {}", found.title, describe(found.accounting));
    let either = |name, works: bool, detail: &str, cause: &str, fix: &str| match works {
        true => Check::ok(name, detail),
        false => Check::degraded(name, Unsupported::new(cause, fix)),
    };
    let mut checks = vec![
        either("target's requests", found.accounting != Accounting::Traffic, &detail, &detail, MARKS),
        either(
            "target's TLS",
            found.reads_encrypted,
            "routes are read under TLS too",
            "no TLS library was found, so routes are read only if it decrypts in place, and statuses are not",
            "give its debug file, or add the USDT marks",
        ),
        match found.for_http2 {
            Some(accounting) => Check::ok("target's HTTP/2", describe(accounting)),
            None => {
                Check::unavailable("target's HTTP/2", Unsupported::new("its streams are not measured", MARKS))
            }
        },
        either("target's statuses", found.reads_status, "read", "not read, so no error rate is given", MARKS),
        match found.watches_stalls {
            true => Check::ok("target's stalls", "watched for throughout"),
            false => Check::degraded(
                "target's stalls",
                Unsupported::because("listed only among the requests that are timed"),
            ),
        },
    ];
    checks.extend(
        found.notes.into_iter().map(|note| Check::degraded("target's build", Unsupported::because(note))),
    );
    checks
}

pub fn check(pid: Pid, debug_dirs: &[PathBuf], profiles: &Profiles) -> Result<Vec<Check>> {
    let found = preview(pid, debug_dirs, profiles)?;
    let mut checks = match found.requests {
        Ok(following) => check_requests(&found.program, following),
        Err(why) => {
            let fix = "name two of its functions with --request-start and --request-end";
            vec![Check::unavailable(
                "target's requests",
                Unsupported::new(format!("stacks only: {why}"), fix),
            )]
        }
    };
    checks.push(match &found.without_unwind_rules[..] {
        [] => Check::ok("target's stacks", "all of its code has unwind rules"),
        bare => Check::degraded(
            "target's stacks",
            Unsupported::new(
                format!("they stop in {}", bare.join(", ")),
                "give a debug file that has .debug_frame",
            ),
        ),
    });
    checks.push(match found.has_symbols {
        true => Check::ok("target's names", format!("{} has symbols", found.program)),
        false => Check::degraded(
            "target's names",
            Unsupported::new(
                format!("{} is stripped, so only the functions that it exports are named", found.program),
                "install its debug package, or name the recording later with `cachelens symbolize`",
            ),
        ),
    });
    let lua = found.interpreter.map(|layout| layout.map_err(Unsupported::because));
    checks.extend(lua.map(|layout| Check::from_result("target's Lua frames", layout, "named")));
    Ok(checks)
}
