//! Which objects a watch follows.

use kube::{
    Resource,
    api::{ListParams, VersionMatch, WatchParams},
    core::Request,
};

pub(super) type HttpRequest = Result<hyper::Request<Vec<u8>>, kube::core::request::Error>;

#[derive(Clone, Debug)]
pub struct Collection {
    /// The name under which `status` and the metrics show the watch.
    pub(super) kind: &'static str,
    path: String,
    fields: Option<String>,
    labels: Option<String>,
    pub(super) is_optional: bool,
    pub(super) is_often_confirmed: bool,
    pub(super) needs_every_object: bool,
}

impl Collection {
    /// All the objects of a built-in kind.
    pub fn of<K: Resource<DynamicType = ()> + k8s_openapi::Resource>() -> Self {
        Self::in_namespace::<K>(None)
    }

    pub fn in_namespace<K: Resource<DynamicType = ()> + k8s_openapi::Resource>(
        namespace: Option<&str>,
    ) -> Self {
        Self::at(K::KIND, K::url_path(&(), namespace))
    }

    /// All the objects at a path such as `/apis/GROUP/VERSION/PLURAL`.
    pub fn at(kind: &'static str, path: String) -> Self {
        Self {
            kind,
            path,
            fields: None,
            labels: None,
            is_optional: false,
            is_often_confirmed: false,
            needs_every_object: false,
        }
    }

    pub fn kind(&self) -> &'static str {
        self.kind
    }

    #[must_use]
    pub fn with_fields(self, selector: impl Into<String>) -> Self {
        Self { fields: Some(selector.into()), ..self }
    }

    #[must_use]
    pub fn with_labels(self, selector: impl Into<String>) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    /// The cluster may not serve the kind, and then it has no objects. For any other collection, "not
    /// found" is a failure.
    #[must_use]
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// Makes [`super::WatchHandle::confirm`] quick while the collection is small, at the cost of
    /// remembering each object's version.
    #[must_use]
    pub fn often_confirmed(self) -> Self {
        Self { is_often_confirmed: true, ..self }
    }

    /// An object that cannot be read puts the watch behind, instead of counting as absent. This is for
    /// kinds whose absence could allow something, and that no tenant can write.
    #[must_use]
    pub fn needing_every_object(self) -> Self {
        Self { needs_every_object: true, ..self }
    }

    /// A definition may be installed at any moment, but a built-in kind comes only with an upgrade.
    pub(super) fn is_built_in(&self) -> bool {
        self.path.contains(".k8s.io/")
    }

    /// A list that names no resource version must be answered with the latest state, so a server that
    /// lags cannot take a watch back in time.
    fn list_params(&self, limit: Option<u32>) -> ListParams {
        let (field_selector, label_selector) = (self.fields.clone(), self.labels.clone());
        ListParams { label_selector, field_selector, limit, ..ListParams::default() }
    }

    pub(super) fn list(&self) -> HttpRequest {
        Request::new(&self.path).list(&self.list_params(None))
    }

    pub(super) fn list_metadata(&self) -> HttpRequest {
        Request::new(&self.path).list_metadata(&self.list_params(None))
    }

    /// The smallest list that has the cluster's resource version.
    pub(super) fn read_latest_version(&self) -> HttpRequest {
        Request::new(&self.path).list_metadata(&self.list_params(Some(1)))
    }

    /// The server answers this once the cache that feeds its streams has a version, or else with 504.
    pub(super) fn await_cache(&self, version: u64) -> HttpRequest {
        let params = self.list_params(Some(1)).at(&version.to_string());
        Request::new(&self.path).list_metadata(&params.matching(VersionMatch::NotOlderThan))
    }

    pub(super) fn watch(&self, version: u64, seconds: u32) -> HttpRequest {
        let (field_selector, label_selector) = (self.fields.clone(), self.labels.clone());
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() };
        Request::new(&self.path).watch(&params.timeout(seconds), &version.to_string())
    }
}
