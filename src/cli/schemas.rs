//! Tests that the JSON Schemas in `docs/schemas` match the structs that the commands print.
//! `UPDATE_SCHEMAS=1 cargo test` rewrites the files.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use std::fs;

fn check<T: JsonSchema>(name: &str) {
    let schema = SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<T>();
    let text = serde_json::to_string_pretty(&schema).unwrap() + "\n";
    let path = format!("{}/docs/schemas/{name}.json", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        fs::write(&path, &text).unwrap();
    }
    assert!(fs::read_to_string(&path).unwrap() == text, "{path} is out of date");
}

#[test]
fn the_schemas_are_current() {
    check::<crate::analysis::Report>("report");
    check::<crate::analysis::compare::Comparison>("compare");
    check::<crate::analysis::HostReport>("host");
    check::<crate::analysis::outliers::Outliers>("outliers");
    check::<crate::doctor::Diagnosis>("doctor");
}
