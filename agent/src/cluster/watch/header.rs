//! The name and the version of an object, which can be read whatever else is wrong with it.

use serde::Deserialize;
use serde_json::{Result, from_str, value::RawValue};

use super::Name;

pub struct Header {
    pub name: Name,
    /// The resource version. Those of one kind grow with each change.
    pub version: u64,
    pub metadata_bytes: usize,
}

impl Header {
    pub fn read(object: &RawValue) -> Result<Self> {
        #[derive(Deserialize)]
        struct Object<'a> {
            #[serde(borrow)]
            metadata: &'a RawValue,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            #[serde(default)]
            name: String,
            namespace: Option<String>,
            resource_version: String,
        }
        let metadata = from_str::<Object<'_>>(object.get())?.metadata.get();
        let Metadata { name, namespace, resource_version } = from_str(metadata)?;
        let name = match namespace {
            Some(namespace) => format!("{namespace}/{name}"),
            None => name,
        };
        let version = from_str(&resource_version)?;
        Ok(Self { name: name.into(), version, metadata_bytes: metadata.len() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_with_fields_of_the_wrong_type_still_has_a_name_and_a_version() {
        let text =
            r#"{"metadata": {"name": "p", "namespace": "n", "resourceVersion": "7", "labels": 5}}"#;
        let header = Header::read(from_str(text).unwrap()).unwrap();
        assert_eq!((&*header.name, header.version), ("n/p", 7));
    }
}
