//! Draws a document as one self-contained HTML page, by filling in the template `page.html`.

use super::Document;
use anyhow::Result;
use minijinja::{Environment, Value, context};

impl Document {
    pub fn html(&self) -> Result<String> {
        let values = context! { version => env!("CARGO_PKG_VERSION"), ..Value::from_serialize(self) };
        // minijinja escapes HTML because the template's name ends in `.html`.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), values)?)
    }
}
