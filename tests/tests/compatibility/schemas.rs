//! The keys of the settings file and the chart's values, as their JSON Schemas describe them.

use std::fs;
use std::process::Command;

use podlane_tests::{Context, Result, Run, bin_dir, tools};
use serde_json::{Value, json};

use crate::facts::Facts;

/// Adds the types and values that `schema` accepts at `path`, and does so for every key below.
fn add_schema(facts: &mut Facts, root: &Value, path: &str, schema: &Value) -> Result<()> {
    let list = |keyword: &str| match &schema[keyword] {
        Value::Null => &[],
        Value::Array(items) => items.as_slice(),
        single => std::slice::from_ref(single),
    };
    if let Some(reference) = schema["$ref"].as_str() {
        let target = root.pointer(reference.trim_start_matches('#')).context("a bad $ref")?;
        add_schema(facts, root, path, target)?;
    }
    for alternative in ["anyOf", "oneOf", "allOf"].into_iter().flat_map(list) {
        add_schema(facts, root, path, alternative)?;
    }
    list("type").iter().filter_map(Value::as_str).for_each(|kind| facts.add(path, kind));
    for value in list("enum").iter().chain(list("const")).filter(|value| !value.is_null()) {
        facts.add(path, value);
    }
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{key}");
        if !list("required").contains(&json!(key)) {
            facts.add(&path, "optional");
        }
        add_schema(facts, root, &path, property)?;
    }
    for (keyword, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[keyword].is_object() {
            add_schema(facts, root, &format!("{path}{suffix}"), &schema[keyword])?;
        }
    }
    Ok(())
}

fn add_defaults(facts: &mut Facts, path: &str, value: &Value) {
    match value {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(key, value)| add_defaults(facts, &format!("{path}.{key}"), value));
        }
        _ => facts.add(path, format!("default {value}")),
    }
}

#[test]
fn the_settings_keep_their_keys_and_values() -> Result<()> {
    let schema = Command::new(bin_dir()?.join("podlane")).args(["config", "schema"]).run()?;
    let (schema, mut facts) = (serde_json::from_str(&schema)?, Facts::default());
    add_schema(&mut facts, &schema, "settings", &schema)?;
    facts.check("settings.txt")
}

#[test]
fn the_chart_keeps_its_values_and_their_defaults() -> Result<()> {
    let read = |file| fs::read_to_string(tools::repository().join("deploy/chart").join(file));
    let mut schema: Value = serde_json::from_str(&read("values.schema.json")?)?;
    // These keys are generated from the agent's schema, which has its own test.
    schema["properties"]["settings"]["properties"].take();
    let mut facts = Facts::default();
    add_schema(&mut facts, &schema, "values", &schema)?;
    add_defaults(&mut facts, "values", &serde_saphyr::from_str(&read("values.yaml")?)?);
    facts.check("chart.txt")
}
