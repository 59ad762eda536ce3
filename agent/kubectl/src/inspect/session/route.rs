//! Chooses how to reach the agents, by the rights that the caller has.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use kube::{Api, Client, api::PostParams};
use podlane_messages::question::GROUP;

use super::Agents;

/// The least that a command takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Privilege {
    /// It can keep to one namespace.
    Tenant,
    /// It reads what concerns whole nodes.
    Operator,
    /// It acts in other people's pods.
    Exec,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    Exec,
    /// A Query in the agents' namespace, which is answered in full.
    OperatorQuery,
    /// A Query in this namespace, which is answered for it alone.
    TenantQuery(String),
}

/// The routes that would do, with the best first. `exec` works while the agent's daemon is down, and writes nothing
/// to etcd. A Query needs no list of nodes or of the agents' pods, and so suits one namespace.
fn candidates(
    privilege: Privilege,
    namespace: Option<&str>,
    default_namespace: &str,
) -> Vec<Route> {
    let tenant = Route::TenantQuery(namespace.unwrap_or(default_namespace).to_owned());
    match (privilege, namespace) {
        (Privilege::Tenant, Some(_)) => vec![Route::OperatorQuery, Route::Exec, tenant],
        (Privilege::Tenant, None) => vec![Route::Exec, Route::OperatorQuery, tenant],
        (Privilege::Operator, _) => vec![Route::Exec, Route::OperatorQuery],
        (Privilege::Exec, _) => vec![Route::Exec],
    }
}

impl Route {
    fn right(&self, agent_namespace: &str) -> ResourceAttributes {
        let (group, resource, subresource, namespace) = match self {
            Self::Exec => ("", "pods", Some("exec"), agent_namespace),
            Self::OperatorQuery => (GROUP, "queries", None, agent_namespace),
            Self::TenantQuery(namespace) => (GROUP, "queries", None, namespace.as_str()),
        };
        ResourceAttributes {
            verb: Some("create".into()),
            group: Some(group.into()),
            resource: Some(resource.into()),
            subresource: subresource.map(Into::into),
            namespace: Some(namespace.into()),
            ..ResourceAttributes::default()
        }
    }

    fn refusal(&self, agent_namespace: &str) -> String {
        let namespace = self.right(agent_namespace).namespace.unwrap_or_default();
        let right = if *self == Self::Exec {
            "get and create pods/exec"
        } else {
            "create queries.podlane.io"
        };
        format!("this is forbidden: you need the right to {right} in the namespace {namespace:?}")
    }
}

pub async fn choose(client: &Client, options: &Agents, privilege: Privilege) -> Result<Route> {
    let routes = candidates(privilege, options.namespace.as_deref(), client.default_namespace());
    let reviews = Api::<SelfSubjectAccessReview>::all(client.clone());
    let is_allowed = async |route: &Route| {
        let mut review = SelfSubjectAccessReview::default();
        review.spec.resource_attributes = Some(route.right(&options.agent_namespace));
        let review = reviews.create(&PostParams::default(), &review).await;
        anyhow::Ok(
            review
                .context("cannot ask the API server for your rights")?
                .status
                .is_some_and(|it| it.allowed),
        )
    };
    let allowed = try_join_all(routes.iter().map(is_allowed)).await?;
    // The last route takes the smallest right.
    let refusal =
        routes.last().map(|route| route.refusal(&options.agent_namespace)).unwrap_or_default();
    routes
        .into_iter()
        .zip(allowed)
        .find_map(|(route, is_allowed)| is_allowed.then_some(route))
        .context(refusal)
}
