//! Finds where OpenSSL or BoringSSL is given the plain text of a connection. `bpf/tls.h` says what is read there.

use super::search::sites_in;
use super::site::Site;
use crate::profiles::{Action, Key, Probe};
use crate::target::Binary;
use std::rc::Rc;

/// Each action's public functions, and then the internal function that they call. OpenSSL 3 has the internal
/// name among its error messages, so it can be found where the library is linked in and stripped.
const FUNCTIONS: [(Action, [&str; 2], &str); 2] = [
    (Action::Decrypt, ["SSL_read", "SSL_read_ex"], "ssl_read_internal"),
    (Action::Encrypt, ["SSL_write", "SSL_write_ex"], "ssl_write_internal"),
];

/// The instructions to probe, in each binary that has functions both to read and to write.
pub fn sites(binaries: &[Rc<Binary>]) -> Vec<Site> {
    let in_binary = |binary| {
        let [reads, writes] = FUNCTIONS.map(|(action, public, internal)| {
            let plain = Probe::doing(&[action], Key::Current);
            let probes = [
                Probe { symbols: public.map(Into::into).into(), ..plain.clone() },
                Probe { user_of: Some(internal.into()), ..plain },
            ];
            probes.iter().find_map(|probe| sites_in(binary, probe).ok().filter(|sites| !sites.is_empty()))
        });
        Some([reads?, writes?].concat())
    };
    binaries.iter().filter_map(in_binary).flatten().collect()
}
