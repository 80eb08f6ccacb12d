use super::Band;
use std::collections::BTreeMap;

/// One number from another tool or a publication.
#[derive(Clone, Debug, PartialEq)]
pub struct OutsideFigure {
    /// The file and line, for messages.
    pub place: String,
    pub metric: String,
    pub route: Option<String>,
    pub band: Option<Band>,
    pub amount: Amount,
    /// The row's other cells, by their columns' names.
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Amount {
    pub value: f64,
    /// The unit in lower case, which is empty for a bare number.
    pub unit: String,
    /// Whether it was written with a sign, as a change is.
    pub signed: bool,
}
