//! Sends profiles to an OpenTelemetry collector, by OTLP over HTTP.

use super::http::{self, Server, Usage};
use anyhow::{Context, Result, bail};
use percent_encoding::percent_decode_str;
use prost::Message;
use std::path::Path;
use ureq::http::{HeaderName, HeaderValue};

const PATH: &str = "/v1development/profiles";
const HEADERS_VARIABLE: &str = "OTEL_EXPORTER_OTLP_HEADERS";
const USAGE: Usage = Usage {
    flag: "--otlp",
    example: "http://localhost:4318",
    credentials: "put credentials in $OTEL_EXPORTER_OTLP_HEADERS",
};

pub struct Collector {
    server: Server,
    headers: Vec<(String, String)>,
}

/// The answer to a request that succeeded in whole or in part.
#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<Status>,
}

/// Stands for two messages that have the same encoding: `google.rpc.Status`, whose number is a code, and
/// `ExportProfilesPartialSuccess`, whose number counts the rejected profiles.
#[derive(Message)]
struct Status {
    #[prost(int64, tag = "1")]
    number: i64,
    #[prost(string, tag = "2")]
    message: String,
}

/// Parses `KEY=VALUE,KEY=VALUE` with percent escapes, as every OpenTelemetry exporter does.
fn parse_headers(text: &str) -> Option<Vec<(String, String)>> {
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let (name, value) = (name.trim(), percent_decode_str(value.trim()).decode_utf8().ok()?);
        (HeaderName::try_from(name).is_ok() && HeaderValue::from_str(&value).is_ok())
            .then(|| (name.into(), value.into()))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(header).collect()
}

impl Collector {
    pub fn new(url: &str, ca_file: Option<&Path>) -> Result<Collector> {
        let mut headers =
            parse_headers(&std::env::var(HEADERS_VARIABLE).unwrap_or_default()).with_context(|| {
                format!(
                    "can't read ${HEADERS_VARIABLE}; write it like Authorization=Bearer%20TOKEN,X-Tenant=edge"
                )
            })?;
        headers.push(("Content-Type".into(), "application/x-protobuf".into()));
        Ok(Collector {
            server: Server::new(url.trim_end_matches('/').trim_end_matches(PATH), &USAGE, ca_file)?,
            headers,
        })
    }

    /// Sends an export request. Returns the collector's reason if it rejects the profiles themselves, which
    /// must then not be sent again. After an `Err`, the request may be retried.
    pub fn send(&self, request: &[u8]) -> Result<Option<String>> {
        let response = self.server.post(PATH, &self.headers, &[request])?;
        let (status, body) = (response.status(), http::start_of_body(response));
        let reason = match status.is_success() {
            true => match Response::decode(&body[..]).ok().and_then(|response| response.partial_success) {
                Some(Status { number: 1.., message }) => message,
                _ => return Ok(None),
            },
            false => Status::decode(&body[..])
                .map_or_else(|_| String::from_utf8_lossy(&body).into(), |status| status.message),
        };
        let why = format!("{} answered {status}: {}", self.server.url, reason.trim());
        match status.as_u16() {
            200..300 | 400 | 413 => Ok(Some(why)),
            404 => bail!("{why}; give the collector a pipeline for profiles, and give --otlp its HTTP port"),
            _ => bail!(why),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn headers_are_read_as_other_exporters_read_them() {
        let read = super::parse_headers(" Authorization = Basic%20YQ== , X-Tenant=a%2Cb,").unwrap();
        assert_eq!(
            read,
            [("Authorization", "Basic YQ=="), ("X-Tenant", "a,b")]
                .map(|(name, value)| (name.into(), value.into()))
        );
        assert!(["token", "a b=c", "a=b%0D%0Ac"].iter().all(|text| super::parse_headers(text).is_none()));
    }
}
