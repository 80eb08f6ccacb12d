//! Draws a document as one page that needs no network.

use super::Document;
use anyhow::Result;
use minijinja::{Environment, Value, context};

impl Document {
    pub fn html(&self) -> Result<String> {
        let values = context! { version => env!("CARGO_PKG_VERSION"), ..Value::from_serialize(self) };
        // The ending of the template's name turns escaping on.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), values)?)
    }
}
