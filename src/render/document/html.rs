//! Draws a document as one self-contained HTML page, by filling in the template `page.html`.

use super::{Document, Part};
use anyhow::Result;
use minijinja::{Environment, Value, context};

impl Document {
    pub fn html(&self) -> Result<String> {
        let panes = |part: &Part| if let Part::Chooser(chooser) = part { chooser.panes.len() } else { 0 };
        let values = context! {
            version => env!("CARGO_PKG_VERSION"),
            stylesheet => include_str!("page.css"),
            most_panes => self.sections.iter().flat_map(|section| &section.parts).map(panes).max().unwrap_or(0),
            ..Value::from_serialize(self)
        };
        // minijinja escapes HTML because the template's name ends in `.html`.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), values)?)
    }
}
