//! Finds the few sites (instructions to probe) that are needed when Pingora's requests are followed at their
//! socket calls. `bpf/proxies/pingora_sockets.h` handles their hits.

use crate::profiles::{Action, Key, Probe};
use crate::proxies::Traffic;
use crate::proxies::search::sites_in;
use crate::proxies::site::{Route, Site};

/// The functions after which a task runs again with no socket call: a poll of a timer, and a yield.
const PAUSES: [(Action, &str); 2] = [
    (Action::Resume, "<tokio::time::sleep::Sleep as core::future::future::Future>::poll"),
    (Action::Suspend, "tokio::runtime::context::defer"),
];

/// Returns `None` if the traffic or the build needs all of `usual`, the sites of Pingora's profile.
pub fn sites(usual: &[Site], traffic: Traffic) -> Option<Vec<Site>> {
    let those_for = |action, key| {
        let found = usual.iter().filter(|site| site.actions.contains(&action) && site.key == key);
        Some(found.cloned().collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    let starts =
        those_for(Action::Start, Key::Current).filter(|found| found[0].route == Some(Route::RequestLine))?;
    let binary = starts[0].binary.clone();
    let stages = [starts, those_for(Action::Respond, Key::Arg0)?, those_for(Action::End, Key::Current)?];
    // `Accept` is hit only for an HTTP/2 stream, so a hit shows that the traffic needs all the usual sites.
    let mut sites = those_for(Action::Accept, Key::Current)?;
    match traffic {
        Traffic::Plain => {}
        // HTTP/1 under TLS can't be read at the socket, so its start, response and end are probed.
        Traffic::Opaque => sites.extend(stages.concat()),
        Traffic::Hidden => return None,
    }
    for (action, function) in PAUSES {
        let probe = Probe { symbols: vec![function.into()], actions: vec![action], ..Probe::default() };
        sites.extend(sites_in(&binary, &probe).ok()?);
    }
    Some(sites)
}
