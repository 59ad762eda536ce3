//! Reads one object of the Kubernetes API by itself, so that an odd one stops no other.
//!
//! Any tenant can have the API server store `managedFields` that nest deeper than serde reads, or a
//! time later than the last that Rust's date types hold.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Result, Value, from_str, value::RawValue};

/// No field that podlane reads lies deeper.
const MAX_DEPTH: usize = 16;

pub fn read<K: DeserializeOwned>(object: &RawValue) -> Result<K> {
    from_str(object.get()).or_else(|_| K::deserialize(without_oddities(object, MAX_DEPTH)?))
}

/// The value without `managedFields` and whatever else lies too deep, and with every time in range.
fn without_oddities(value: &RawValue, depth: usize) -> Result<Value> {
    let (text, inner) = (value.get(), |value| without_oddities(value, depth - 1));
    match text.as_bytes()[0] {
        _ if depth == 0 => Ok(Value::Null),
        b'{' => {
            let mut fields: BTreeMap<String, &RawValue> = from_str(text)?;
            // A label may have that name too, but is no list.
            fields.retain(|key, value| key != "managedFields" || !value.get().starts_with('['));
            fields.into_iter().map(|(key, value)| Ok((key, inner(value)?))).collect()
        }
        b'[' => from_str::<Vec<&RawValue>>(text)?.into_iter().map(inner).collect(),
        _ => Ok(match from_str(text)? {
            Value::String(text) if is_time_out_of_range(&text) => Timestamp::MAX.to_string().into(),
            other => other,
        }),
    }
}

fn is_time_out_of_range(text: &str) -> bool {
    let punctuation = text.chars().filter(|character| !character.is_ascii_digit());
    punctuation.eq("--T::Z".chars()) && text.parse::<Timestamp>().is_err()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    fn pod(metadata: &str) -> Box<RawValue> {
        let labels = r#""labels": {"managedFields": "kept"}"#;
        let head = r#""name": "p", "namespace": "n", "resourceVersion": "7""#;
        RawValue::from_string(format!(r#"{{"metadata": {{{head}, {labels}, {metadata}}}}}"#))
            .unwrap()
    }

    #[test]
    fn deep_fields_and_late_times_do_not_keep_an_object_from_being_read() {
        let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(5000), "}".repeat(5000));
        for time in ["9999-12-31T23:59:59Z", "292277026596-12-04T15:30:07Z"] {
            let object = pod(&format!(
                r#""deletionTimestamp": "{time}", "managedFields": [{{"fieldsV1": {deep}}}]"#
            ));
            assert!(from_str::<Pod>(object.get()).is_err());
            let metadata = read::<Pod>(&object).unwrap().metadata;
            assert!(metadata.deletion_timestamp.is_some());
            assert_eq!(metadata.labels.unwrap()["managedFields"], "kept");
        }
    }
}
