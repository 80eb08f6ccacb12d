//! Holds what the HTTP clients have in common: the checks of an address, the certificates to trust, and the mark of an
//! error that is worth another try.

use crate::model::Unsupported;
use anyhow::{Context, Result, anyhow, ensure};
use std::io::{Read, Write};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;
use ureq::config::ConfigBuilder;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// The wait for a connection. A round figure, which outlasts a few lost packets but soon reports a dead host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit on a whole post and its response. A round figure, which leaves time for a large body on a slow
/// link, and still ends the wait for a server that hangs.
const POST_TIMEOUT: Duration = Duration::from_secs(600);

/// The error context that marks a server as unreachable or overloaded.
#[derive(Debug)]
pub struct Transient;

impl std::fmt::Display for Transient {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("the server is not available")
    }
}

/// Makes an error after which the same request may succeed.
pub fn transient(why: String) -> anyhow::Error {
    anyhow::Error::new(Unsupported::because(why)).context(Transient)
}

/// Whether the request that gave this error may succeed if it is tried again.
pub fn is_transient(error: &anyhow::Error) -> bool {
    error.is::<Transient>()
}

/// The certificates to trust: those in `ca_file`, or else the system's.
fn root_certificates(ca_file: Option<&Path>) -> Result<Vec<Certificate<'static>>> {
    let Some(path) = ca_file else {
        let found = rustls_native_certs::load_native_certs().certs;
        return Ok(found.iter().map(|found| Certificate::from_der(found).to_owned()).collect());
    };
    let pem = std::fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
    let certificate = |item| if let PemItem::Certificate(found) = item { Some(found) } else { None };
    let found: Vec<_> = ureq::tls::parse_pem(&pem).map_while(Result::ok).filter_map(certificate).collect();
    ensure!(!found.is_empty(), "{} holds no certificate; give --ca-file a PEM file", path.display());
    Ok(found)
}

fn config(roots: &[Certificate<'static>]) -> ConfigBuilder<AgentScope> {
    ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::new_with_certs(roots)).build())
        .http_status_as_error(false)
        .timeout_connect(Some(CONNECT_TIMEOUT))
}

/// The settings of a client that downloads from anywhere, through redirects and the environment's proxy.
pub fn download_config() -> Result<ConfigBuilder<AgentScope>> {
    Ok(config(&root_certificates(None)?))
}

/// A server that data is posted to. It is reached directly, and its redirects are not followed.
#[derive(Clone)]
pub struct Server {
    agent: ureq::Agent,
    /// The address, with no `/` at its end. It holds no secret, so messages may show it.
    pub url: String,
    /// Whether what is sent goes over TLS or stays on this host.
    pub is_private: bool,
}

/// How the user gives a server's address, for the errors about a wrong one.
pub struct Usage {
    pub flag: &'static str,
    pub example: &'static str,
    /// Where credentials belong.
    pub credentials: &'static str,
}

impl Server {
    pub fn new(url: &str, usage: &Usage, ca_file: Option<&Path>) -> Result<Server> {
        let Usage { flag, example, credentials } = usage;
        // No message repeats a URL until it is known to hold no secret.
        ensure!(
            !url.contains(['@', '?']),
            "{flag} has credentials or parameters in it, which other users can read; {credentials}"
        );
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.with_context(|| format!("{flag} is not an HTTP address; write it like {example}"))?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_secure = uri.scheme_str() == Some("https");
        let is_local =
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let config = config(&if is_secure { root_certificates(ca_file)? } else { Vec::new() })
            .max_redirects(0)
            .proxy(None)
            .timeout_global(Some(POST_TIMEOUT));
        let (agent, url) = (config.build().into(), url.trim_end_matches('/').into());
        Ok(Server { agent, url, is_private: is_secure || is_local })
    }

    /// Posts the parts of a body, compressed, to `path` under the server's address.
    pub fn post(
        &self,
        path: &str,
        headers: &[(String, String)],
        parts: &[&[u8]],
    ) -> Result<Response<ureq::Body>> {
        let mut body = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        parts.iter().try_for_each(|part| body.write_all(part))?;
        let request = self.agent.post(format!("{}{path}", self.url)).header("Content-Encoding", "gzip");
        let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        request.send(&body.finish()?[..]).map_err(|error| match error.to_string() {
            why if why.contains("certificate") => {
                anyhow!("can't trust {}: {why}; name its authority's certificate with --ca-file", self.url)
            }
            why => transient(format!(
                "can't reach {}: {why}; check the address, and that the server is up",
                self.url
            )),
        })
    }
}

/// The start of a response's body, which is enough to hold a server's reason.
pub fn start_of_body(response: Response<ureq::Body>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = response.into_body().into_reader().take(4096).read_to_end(&mut bytes);
    bytes
}
