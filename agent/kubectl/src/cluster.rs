//! The requests and the waiting that every step shares.

use std::{fmt::Debug, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use backon::{ConstantBuilder, Retryable};
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod};
use kube::{
    Api, Client, Config, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListMeta, ListParams, Patch, PatchParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use podlane_messages::{api_object, handover::TAKEOVER_READY};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};
use tokio::time::Instant;

/// Selects the agents' pods and their DaemonSet.
pub const AGENTS: &str = "app.kubernetes.io/name=podlane";

const PAGE: u32 = 200;

/// Which cluster, and as whom.
#[derive(Clone, clap::Args)]
pub struct Access {
    /// The kubeconfig [default: as for kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long)]
    context: Option<String>,
}

impl Access {
    pub async fn connect(&self) -> Result<Client> {
        let kubeconfig =
            self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let kubeconfig = kubeconfig.context("cannot read the kubeconfig")?;
        let options =
            KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let proxy = self.proxy_in(&kubeconfig).map(str::parse).transpose();
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await?;
        // As for kubectl, NO_PROXY does not apply to a proxy that the kubeconfig names.
        config.proxy_url = proxy.context("the proxy-url is no URL")?.or(config.proxy_url);
        // A pod's refusal comes back as 503, and a disruption budget's as 429. Both are answers.
        config.default_retry = false;
        Ok(Client::try_from(config)?)
    }

    fn proxy_in<'a>(&self, kubeconfig: &'a Kubeconfig) -> Option<&'a str> {
        let name = self.context.as_ref().or(kubeconfig.current_context.as_ref())?;
        let context = kubeconfig.contexts.iter().find(|it| it.name == *name)?.context.as_ref()?;
        let cluster = kubeconfig.clusters.iter().find(|it| it.name == context.cluster)?;
        cluster.cluster.as_ref()?.proxy_url.as_deref().filter(|url| !url.is_empty())
    }
}

/// An error with its causes. Of the API server's refusal it has the message, where kube would print every field.
pub fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }
        let text = cause.to_string();
        // kube's errors repeat their causes.
        if !parts.last().is_some_and(|outer: &String| outer.ends_with(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}

/// Turns the API server's refusal into `None`, for what a command can do without.
pub fn if_allowed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 403) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

pub struct Cluster {
    pub client: Client,
    pub is_dry_run: bool,
    /// How long a step may take.
    pub patience: Duration,
}

impl Cluster {
    /// Whether there is an object of a kind that the cluster may not have at all.
    pub async fn has_any(&self, kind: &GroupVersionKind) -> Result<bool> {
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::from_gvk(kind));
        match api.list(&ListParams::default().limit(1)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
            listed => Ok(!listed?.items.is_empty()),
        }
    }

    /// Does [`list_pages`] in all namespaces.
    pub async fn list<K, T>(
        &self,
        params: ListParams,
        digest: impl Fn(K) -> Option<T>,
    ) -> Result<Vec<T>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
    {
        list_pages(&Api::all(self.client.clone()), params, digest).await
    }

    /// The pods on a node that have not finished.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>> {
        let fields = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
        self.list(ListParams::default().fields(&fields), Some).await
    }

    pub async fn node(&self, name: &str) -> Result<Node> {
        Api::all(self.client.clone())
            .get_opt(name)
            .await?
            .with_context(|| format!("there is no node {name:?}"))
    }

    pub async fn patch_node(&self, name: &str, patch: Value) -> Result<()> {
        let nodes = Api::<Node>::all(self.client.clone());
        let patched = nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await;
        patched.map(drop).with_context(|| format!("cannot change the node {name}"))
    }

    /// With no value, the label is removed.
    pub async fn label(&self, node: &str, key: &str, value: Option<&str>) -> Result<()> {
        self.patch_node(node, json!({"metadata": {"labels": {key: value}}})).await
    }

    /// With no value, the annotation is removed.
    pub async fn annotate(&self, node: &str, key: &str, value: Option<&str>) -> Result<()> {
        self.patch_node(node, json!({"metadata": {"annotations": {key: value}}})).await
    }

    /// Repeats `attempt` until it succeeds, and else gives its last error.
    pub async fn wait<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + self.patience;
        let each_second =
            ConstantBuilder::new().with_delay(Duration::from_secs(1)).without_max_times();
        let outcome = (|| attempt()).retry(each_second).when(|_| Instant::now() < deadline).await;
        outcome.with_context(|| format!("after {} s", self.patience.as_secs()))
    }
}

/// Reads objects a page at a time, and keeps what `digest` makes of each.
pub async fn list_pages<K, T>(
    api: &Api<K>,
    params: ListParams,
    mut digest: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let (mut params, mut all) = (params.limit(PAGE), Vec::new());
    let (client, request) = (api.clone().into_client(), Request::new(api.resource_url()));
    loop {
        let page = client.request::<Page>(request.list(&params)?).await;
        let page = page.with_context(|| format!("cannot list {}", K::plural(&())))?;
        for item in page.items.into_iter().flatten() {
            let object = api_object::read(&item);
            all.extend(digest(object.with_context(|| format!("cannot read a {}", K::kind(&())))?));
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// Its items are read one by one, since some have fields that kube's own reading stops at.
#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<Box<RawValue>>>,
}

pub fn takeover_condition(node: &Node) -> Option<&NodeCondition> {
    node.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == TAKEOVER_READY)
}
