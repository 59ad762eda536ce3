//! What a request to the API server asks for, by its URL.

use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct Target {
    path: String,
    query: BTreeMap<String, String>,
    /// Empty for a path such as `/version`.
    pub resource: String,
    /// Whether it is all objects of the resource, and not one by its name.
    pub is_collection: bool,
}

impl Target {
    pub fn parse(url: &str) -> Self {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (group, rest) = match &segments[..] {
            ["api", _, rest @ ..] => (None, rest),
            ["apis", group, _, rest @ ..] => (Some(*group), rest),
            _ => (None, &[][..]),
        };
        let rest = if let ["namespaces", _, _, ..] = rest { &rest[2..] } else { rest };
        Self {
            path: path.into(),
            query: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
            resource: rest.first().copied().into_iter().chain(group).collect::<Vec<_>>().join("."),
            is_collection: rest.len() == 1,
        }
    }

    pub fn is_watch(&self) -> bool {
        self.query.get("watch").is_some_and(|value| value == "true" || value == "1")
    }

    /// The oldest resource version that the client accepts. A consistent read has none.
    pub fn version(&self) -> Option<u64> {
        self.query.get("resourceVersion")?.parse().ok()
    }

    /// Makes a list ask for the objects exactly as they were at a version.
    pub fn pin_to(&mut self, version: u64) {
        self.query.insert("resourceVersion".into(), version.to_string());
        self.query.insert("resourceVersionMatch".into(), "Exact".into());
    }

    pub fn url(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        format!("{}?{}", self.path, query.extend_pairs(&self.query).finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_its_resource_in_every_scope() {
        for (url, resource, is_collection) in [
            ("/api/v1/namespaces?watch=true", "namespaces", true),
            ("/api/v1/namespaces/a", "namespaces", false),
            ("/api/v1/namespaces/a/pods", "pods", true),
            ("/api/v1/nodes/node1/status", "nodes", false),
            ("/apis/discovery.k8s.io/v1/endpointslices", "endpointslices.discovery.k8s.io", true),
            ("/version", "", false),
        ] {
            let target = Target::parse(url);
            assert_eq!((&*target.resource, target.is_collection), (resource, is_collection));
        }
    }
}
