//! Sends SQL to ClickHouse over its HTTP interface, and tells errors that are worth a retry from the rest.

use crate::store::http::{self, Server, Transient, Usage};
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use std::io::{BufReader, Read};
use std::path::Path;
use std::str::FromStr;

const USAGE: Usage = Usage {
    flag: "--url",
    example: "https://clickhouse.example:8443",
    credentials: "put credentials in a file, and name it with --credentials",
};

/// ClickHouse's codes for transient errors, which clear by themselves or once a server is back.
const TRANSIENT_ERROR_CODES: [u32; 16] = [
    3,    // UNEXPECTED_END_OF_FILE, as when a shard dies in mid-answer.
    32,   // ATTEMPT_TO_READ_AFTER_EOF
    201,  // QUOTA_EXCEEDED
    202,  // TOO_MANY_SIMULTANEOUS_QUERIES
    203,  // NO_FREE_CONNECTION
    209,  // SOCKET_TIMEOUT
    210,  // NETWORK_ERROR
    225,  // NO_ZOOKEEPER
    236,  // ABORTED, as in a shutdown.
    242,  // TABLE_IS_READ_ONLY, as a replica is without ZooKeeper.
    243,  // NOT_ENOUGH_SPACE
    252,  // TOO_MANY_PARTS
    279,  // ALL_CONNECTION_TRIES_FAILED
    319,  // UNKNOWN_STATUS_OF_INSERT
    999,  // KEEPER_EXCEPTION
    1000, // POCO_EXCEPTION, from the network library.
];

/// A query must not fail after its HTTP status is sent. This parameter is not a setting, so a user with `readonly=1` may
/// give it.
const QUERY_PATH: &str = "/?wait_end_of_query=1";
/// An insert must also reach its shard before it is acknowledged.
const INSERT_PATH: &str = "/?wait_end_of_query=1&insert_distributed_sync=1";

/// A 64-bit integer in an answer. Whether the server quotes those is a setting, which a read-only user can't change.
#[derive(Deserialize)]
#[serde(untagged)]
enum Wide<T> {
    Bare(T),
    Quoted(String),
}

impl<T: FromStr> Wide<T> {
    fn value<E: serde::de::Error>(self) -> Result<T, E> {
        match self {
            Wide::Bare(number) => Ok(number),
            Wide::Quoted(text) => text.parse().map_err(|_| E::custom("expected an integer")),
        }
    }
}

/// Deserialises a 64-bit integer, quoted or not.
pub(super) fn wide<'de, D: Deserializer<'de>, T: Deserialize<'de> + FromStr>(
    input: D,
) -> Result<T, D::Error> {
    Wide::deserialize(input)?.value()
}

/// Deserialises the result of `sumMap`: a histogram's buckets, and their 64-bit counts.
pub(super) fn summed_map<'de, D: Deserializer<'de>>(input: D) -> Result<(Vec<u16>, Vec<u64>), D::Error> {
    let (buckets, counts): (_, Vec<Wide<u64>>) = Deserialize::deserialize(input)?;
    Ok((buckets, counts.into_iter().map(Wide::value).collect::<Result<_, _>>()?))
}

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

    fn send(&self, path: &str, sql: &str, rows: &[u8]) -> Result<impl Read + use<>> {
        let login = self.credentials.as_ref().map(|Credentials { user, password }| {
            (
                "Authorization".into(),
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))),
            )
        });
        let response = self.server.post(path, login.as_slice(), &[sql.as_bytes(), b"\n", rows])?;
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
        match code {
            // These are an unknown table and an unknown database.
            Some(60 | 81) => bail!("{why}; check --database, or run `cachelens fleet init`"),
            // These are failed logins.
            Some(192..=194 | 516) => {
                bail!("{why}; it refused the user or the password, so check --credentials")
            }
            // These are limits on a query's rows, time and memory.
            Some(158..=160 | 241) => bail!("{why}; choose a shorter time, or fewer hosts with --where"),
            Some(code) if TRANSIENT_ERROR_CODES.contains(&code) => Err(http::transient(why)),
            // An answer with no code is from a proxy in front of the server.
            None if status >= 500 || [408, 429].contains(&status) => Err(http::transient(why)),
            _ => bail!(why),
        }
    }

    pub fn execute(&self, sql: &str) -> Result<()> {
        self.insert(sql, &[])
    }

    pub(super) fn insert(&self, sql: &str, rows: &[u8]) -> Result<()> {
        std::io::copy(&mut self.send(INSERT_PATH, sql, rows)?, &mut std::io::sink())
            .map(drop)
            .context(Transient)
    }

    /// Whether a query gives any row.
    pub(super) fn finds(&self, sql: &str) -> Result<bool> {
        Ok(!self.select::<serde_json::Value>(sql)?.is_empty())
    }

    pub(super) fn select<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        let answer = self.send(QUERY_PATH, &format!("{sql} FORMAT JSONEachRow"), &[])?;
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
