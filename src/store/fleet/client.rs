//! Sends SQL to ClickHouse over its HTTP interface, and tells errors that are worth a retry from the rest.

use crate::store::http::{self, Server, Transient, Usage};
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use serde::de::DeserializeOwned;
use std::io::{BufReader, Read};
use std::path::Path;

const USAGE: Usage = Usage {
    flag: "--url",
    example: "https://clickhouse.example:8443",
    credentials: "put credentials in a file, and name it with --credentials",
};

/// ClickHouse's error codes for a wrong name, wrong SQL, wrong credentials and no right to write. Trying
/// again won't help with these.
const PERMANENT_ERROR_CODES: [u32; 12] = [16, 47, 60, 62, 81, 164, 170, 192, 193, 194, 497, 516];

/// The settings of every request. An insert must reach its shard before it is acknowledged, a query must not
/// fail after its HTTP status is sent, and 64-bit integers must be JSON numbers.
const SETTINGS: &str =
    "insert_distributed_sync=1&wait_end_of_query=1&output_format_json_quote_64bit_integers=0";

/// A user name and a password. The type has no `Debug`, so that no message can print the password.
#[derive(Clone)]
pub struct Credentials {
    pub user: String,
    pub password: String,
}

#[derive(Clone)]
pub struct Client {
    server: Server,
    credentials: Option<Credentials>,
}

impl Client {
    pub fn new(url: &str, credentials: Option<Credentials>, ca_file: Option<&Path>) -> Result<Client> {
        let server = Server::new(url, &USAGE, ca_file)?;
        ensure!(
            server.is_private || credentials.is_none(),
            "{url} would get the password in the clear; use https://"
        );
        Ok(Client { server, credentials })
    }

    pub fn url(&self) -> &str {
        &self.server.url
    }

    fn send(&self, sql: &str, rows: &[u8]) -> Result<impl Read + use<>> {
        let login = self.credentials.as_ref().map(|Credentials { user, password }| {
            (
                "Authorization".into(),
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))),
            )
        });
        let response =
            self.server.post(&format!("/?{SETTINGS}"), login.as_slice(), &[sql.as_bytes(), b"\n", rows])?;
        let status = response.status().as_u16();
        if status == 200 {
            return Ok(response.into_body().into_reader());
        }
        let mut error_text = String::from_utf8_lossy(&http::start_of_body(response))
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        if let Some(credentials) = self.credentials.as_ref().filter(|given| !given.password.is_empty()) {
            error_text = error_text.replace(&credentials.password, "…");
        }
        let code = error_text
            .split_once("Code: ")
            .and_then(|(_, rest)| rest.split([',', '.']).next()?.parse::<u32>().ok());
        let why =
            format!("{} answered {status}: {}", self.url(), error_text.chars().take(400).collect::<String>());
        // 60 and 81 are an unknown table and an unknown database. 192 to 194 and 516 are failed logins.
        match code {
            Some(60 | 81) => bail!("{why}; check --database, or run `cachelens fleet init`"),
            Some(192..=194 | 516) => {
                bail!("{} refused the user or the password; check --credentials", self.url())
            }
            Some(code) if PERMANENT_ERROR_CODES.contains(&code) => bail!(why),
            _ if status < 500 && ![408, 429].contains(&status) => bail!(why),
            _ => Err(http::transient(why)),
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
                    self.url()
                ),
            })
    }
}
