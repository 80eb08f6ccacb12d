//! Defines the flags that say how to reach a ClickHouse server, and connects with them.

use crate::store::fleet::{Client, Credentials, Fleet};
use anyhow::{Context, Result};
use std::io::Read;
use std::path::PathBuf;

/// The ClickHouse flags other than the server's address.
#[derive(clap::Args)]
#[command(next_help_heading = "ClickHouse")]
pub struct AccessArgs {
    /// The database that holds the tables
    #[arg(long, value_name = "NAME", default_value = "cachelens")]
    pub database: String,
    /// A file with USER:PASSWORD in it [default: $CACHELENS_USER and $CACHELENS_PASSWORD]
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
    /// The certificates to trust, in place of the system's
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The server's HTTP address, like https://clickhouse.example:8443
    #[arg(long, help_heading = "ClickHouse")]
    pub url: String,
    #[command(flatten)]
    pub access: AccessArgs,
}

impl AccessArgs {
    fn credentials(&self) -> Result<Option<Credentials>> {
        let Some(path) = &self.credentials else {
            let [user, password] =
                ["CACHELENS_USER", "CACHELENS_PASSWORD"].map(|name| std::env::var(name).ok());
            let given = user.is_some() || password.is_some();
            return Ok(given.then(|| Credentials {
                user: user.unwrap_or("default".into()),
                password: password.unwrap_or_default(),
            }));
        };
        let mut text = String::new();
        // The path is not repeated, in case the password itself was typed in its place.
        std::fs::File::open(path)
            .and_then(|file| file.take(1 << 16).read_to_string(&mut text))
            .context("can't read the file that --credentials names")?;
        let line = text
            .trim_start_matches('\u{feff}')
            .lines()
            .find(|line| !line.trim().is_empty())
            .unwrap_or_default();
        let (user, password) = line
            .split_once(':')
            .context("the file that --credentials names has no colon; write USER:PASSWORD in it")?;
        Ok(Some(Credentials { user: user.trim().into(), password: password.into() }))
    }

    pub fn client(&self, url: &str) -> Result<Client> {
        Client::new(url, self.credentials()?, self.ca_file.as_deref())
    }
}

impl ServerArgs {
    pub fn open(&self) -> Result<Fleet> {
        Fleet::open(self.access.client(&self.url)?, &self.access.database)
    }
}
