//! Sends SQL to ClickHouse over its HTTP interface, and tells errors that are worth a retry from the rest.

use crate::model::Unsupported;
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use serde::de::DeserializeOwned;
use std::io::{BufReader, Read, Write};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;
use ureq::http::Uri;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};

/// ClickHouse's error codes for a wrong name, wrong SQL, wrong credentials and no right to write. Trying
/// again won't help with these.
const PERMANENT_ERROR_CODES: [u32; 12] = [16, 47, 60, 62, 81, 164, 170, 192, 193, 194, 497, 516];

/// The settings of every request. An insert must reach its shard before it is acknowledged, a query must not
/// fail after its HTTP status is sent, and 64-bit integers must be JSON numbers.
const SETTINGS: &str =
    "insert_distributed_sync=1&wait_end_of_query=1&output_format_json_quote_64bit_integers=0";

/// The error context that marks a server as unreachable or overloaded.
#[derive(Debug)]
struct Transient;

impl std::fmt::Display for Transient {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("ClickHouse is not available")
    }
}

/// Whether the request that gave this error may succeed if it is tried again.
pub fn is_transient(error: &anyhow::Error) -> bool {
    error.is::<Transient>()
}

/// A user name and a password. The type has no `Debug`, so that no message can print the password.
#[derive(Clone)]
pub struct Credentials {
    pub user: String,
    pub password: String,
}

#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    pub url: String,
    credentials: Option<Credentials>,
}

/// The certificates to trust: those in `ca_file`, or else the system's.
fn root_certificates(ca_file: Option<&Path>) -> Result<Vec<Certificate<'static>>> {
    let Some(path) = ca_file else {
        return Ok(rustls_native_certs::load_native_certs()
            .certs
            .iter()
            .map(|found| Certificate::from_der(found).to_owned())
            .collect());
    };
    let pem = std::fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
    let certificate = |item| if let PemItem::Certificate(found) = item { Some(found) } else { None };
    let found: Vec<_> = ureq::tls::parse_pem(&pem).map_while(Result::ok).filter_map(certificate).collect();
    ensure!(!found.is_empty(), "{} holds no certificate; give --ca-file a PEM file", path.display());
    Ok(found)
}

impl Client {
    pub fn new(url: &str, credentials: Option<Credentials>, ca_file: Option<&Path>) -> Result<Client> {
        // No message repeats a URL until it is known to hold no secret.
        ensure!(
            !url.contains(['@', '?']),
            "--url has credentials or parameters in it, which other users can read; put credentials in a file, and name it with --credentials"
        );
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri =
            uri.context("--url is not an HTTP address; write it like https://clickhouse.example:8443")?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let secure = uri.scheme_str() == Some("https");
        let is_local =
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        ensure!(
            secure || is_local || credentials.is_none(),
            "{url} would get the password in the clear; use https://"
        );
        let roots = RootCerts::new_with_certs(&if secure { root_certificates(ca_file)? } else { Vec::new() });
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_global(Some(Duration::from_secs(600)));
        Ok(Client { agent: config.build().into(), url: url.trim_end_matches('/').into(), credentials })
    }

    fn send(&self, sql: &str, rows: &[u8]) -> Result<impl Read + use<>> {
        let mut body = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        [sql.as_bytes(), b"\n", rows].iter().try_for_each(|part| body.write_all(part))?;
        let mut request =
            self.agent.post(format!("{}/?{SETTINGS}", self.url)).header("Content-Encoding", "gzip");
        if let Some(Credentials { user, password }) = &self.credentials {
            request = request.header(
                "Authorization",
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))),
            );
        }
        let transient_error = |why: String| anyhow::Error::new(Unsupported::because(why)).context(Transient);
        let response = request.send(&body.finish()?[..]).map_err(|error| match error.to_string() {
            why if why.contains("certificate") => {
                anyhow!("can't trust {}: {why}; name its authority's certificate with --ca-file", self.url)
            }
            why => transient_error(format!(
                "can't reach {}: {why}; check the address, and that the server is up",
                self.url
            )),
        })?;
        let status = response.status().as_u16();
        let reader = response.into_body().into_reader();
        if status == 200 {
            return Ok(reader);
        }
        let mut error_text = Vec::new();
        let _ = reader.take(4096).read_to_end(&mut error_text);
        let mut error_text =
            String::from_utf8_lossy(&error_text).split_whitespace().collect::<Vec<_>>().join(" ");
        if let Some(credentials) = self.credentials.as_ref().filter(|given| !given.password.is_empty()) {
            error_text = error_text.replace(&credentials.password, "…");
        }
        let code = error_text
            .split_once("Code: ")
            .and_then(|(_, rest)| rest.split([',', '.']).next()?.parse::<u32>().ok());
        let why =
            format!("{} answered {status}: {}", self.url, error_text.chars().take(400).collect::<String>());
        // 60 and 81 are an unknown table and an unknown database. 192 to 194 and 516 are failed logins.
        match code {
            Some(60 | 81) => bail!("{why}; check --database, or run `cachelens fleet init`"),
            Some(192..=194 | 516) => {
                bail!("{} refused the user or the password; check --credentials", self.url)
            }
            Some(code) if PERMANENT_ERROR_CODES.contains(&code) => bail!(why),
            _ if status < 500 && ![408, 429].contains(&status) => bail!(why),
            _ => Err(transient_error(why)),
        }
    }

    pub fn execute(&self, sql: &str) -> Result<()> {
        self.insert(sql, &[])
    }

    pub(super) fn insert(&self, sql: &str, rows: &[u8]) -> Result<()> {
        std::io::copy(&mut self.send(sql, rows)?, &mut std::io::sink()).map(drop).context(Transient)
    }

    pub(super) fn select<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        let answer = self.send(&format!("{sql} FORMAT JSONEachRow"), &[])?;
        serde_json::Deserializer::from_reader(BufReader::new(answer))
            .into_iter()
            .collect::<Result<_, _>>()
            .map_err(|error| match error.is_io() {
                true => anyhow!(error).context(Transient),
                false => anyhow!(
                    "{} does not answer as ClickHouse does ({error}); give --url its HTTP port",
                    self.url
                ),
            })
    }
}
