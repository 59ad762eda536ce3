//! Authentication, and the policies under `deploy/iam`, evaluated as IAM would.

use serde_json::Value;
use wildmatch::WildMatch;

use super::query::Query;
use crate::cloud::{ACCOUNT, Cloud, Refusal, refuse};
use crate::http::Request;
use crate::identity::{IRSA_KEY, POD_IDENTITY_KEY};
use crate::imds::role_credentials;
use crate::{ACCESS_KEY, CLUSTER_NAME, Families, Family, Iam, REGION, Tags};

/// The access key that signed a request, followed by the parts of the signature's scope.
pub fn credential(request: &Request) -> Vec<&str> {
    let credential =
        request.header("authorization").and_then(|header| header.split(['=', ',']).nth(1));
    credential.unwrap_or_default().split('/').collect()
}

/// Checks the key, its session token and the signature's scope, but not the signature itself.
pub fn authenticate(cloud: &Cloud, request: &Request) -> Result<(), Refusal> {
    if let [key, _, REGION, "ec2", "aws4_request"] = credential(request)[..] {
        let presented =
            (key.to_owned(), request.header("x-amz-security-token").unwrap_or_default().to_owned());
        if [ACCESS_KEY, IRSA_KEY, POD_IDENTITY_KEY].contains(&key)
            || cloud.instances.iter().any(|instance| role_credentials(instance) == presented)
        {
            return Ok(());
        }
    }
    refuse("AuthFailure", "AWS was not able to validate the provided access credentials")
}

pub fn denied<T>(action: &str, resource: &str) -> Result<T, Refusal> {
    let message = format!(
        "You are not authorized to perform this operation. User: arn:aws:sts::{ACCOUNT}:assumed-role/node is not \
         authorized to perform: ec2:{action} on resource: {resource} because no identity-based policy allows it."
    );
    refuse("UnauthorizedOperation", message)
}

pub struct Policy(Vec<Value>);

impl Policy {
    pub fn new(iam: Iam, families: Families) -> Self {
        let statements = |family: &Family| {
            let text = match (family, iam) {
                (Family::V6, _) => include_str!("../../../../deploy/iam/policy-ipv6.json"),
                (_, Iam::Plain) => include_str!("../../../../deploy/iam/policy.json"),
                (_, Iam::Scoped) => include_str!("../../../../deploy/iam/policy-scoped.json"),
            };
            let policy: Value = serde_json::from_str(&text.replace("CLUSTER_NAME", CLUSTER_NAME))
                .expect("a policy is JSON");
            policy["Statement"].as_array().expect("a policy has statements").clone()
        };
        Self(families.list().iter().flat_map(statements).collect())
    }

    /// Checks that the policy allows the call on every resource that it touches.
    pub fn authorize(&self, cloud: &Cloud, action: &str, query: Query) -> Result<(), Refusal> {
        let mut requested = query.tags("TagSpecification.1.Tag")?;
        let tags_at_creation = !requested.is_empty();
        requested.extend(query.tags("Tag")?);
        let context: Tags = prefixed("aws:RequestTag/", &requested).collect();
        for id in resources(cloud, action, query)? {
            let (arn, tags) = describe(cloud, &id);
            let mut context = context.clone();
            context.extend(tags.into_iter().flat_map(|tags| prefixed("aws:ResourceTag/", tags)));
            self.check(action, &arn, &context)?;
        }
        if tags_at_creation {
            let mut context = context;
            context.insert("ec2:CreateAction".into(), action.into());
            self.check("CreateTags", &describe(cloud, "eni-*").0, &context)?;
        }
        Ok(())
    }

    fn check(&self, action: &str, arn: &str, context: &Tags) -> Result<(), Refusal> {
        let allows = |statement: &Value| {
            assert_eq!(statement["Effect"], "Allow", "the lab evaluates no other effect");
            any_matches(&statement["Action"], &format!("ec2:{action}"))
                && any_matches(&statement["Resource"], arn)
                && statement["Condition"].as_object().into_iter().flatten().all(
                    |(operator, tests)| {
                        assert_eq!(operator, "StringEquals", "the lab evaluates no other operator");
                        let mut tests = tests.as_object().into_iter().flatten();
                        tests.all(|(key, wanted)| {
                            context.get(key).is_some_and(|value| wanted == value)
                        })
                    },
                )
        };
        if self.0.iter().any(allows) { Ok(()) } else { denied(action, arn) }
    }
}

fn prefixed<'a>(prefix: &'a str, tags: &'a Tags) -> impl Iterator<Item = (String, String)> + 'a {
    tags.iter().map(move |(key, value)| (format!("{prefix}{key}"), value.clone()))
}

fn any_matches(patterns: &Value, text: &str) -> bool {
    match patterns {
        Value::Array(patterns) => patterns.iter().any(|pattern| any_matches(pattern, text)),
        pattern => pattern.as_str().is_some_and(|pattern| WildMatch::new(pattern).matches(text)),
    }
}

/// The ids of the resources that a call touches.
fn resources(cloud: &Cloud, action: &str, query: Query) -> Result<Vec<String>, Refusal> {
    let mut ids = Vec::new();
    if !action.starts_with("Describe") {
        ids.extend(query.list("ResourceId")?);
        ids.extend(query.list("SecurityGroupId")?);
        for name in ["NetworkInterfaceId", "InstanceId", "SubnetId"] {
            ids.extend(query.optional(name)?);
        }
        for name in ["AttachmentId", "Attachment.AttachmentId"] {
            if let Some(Ok(eni)) = query.0.get(name).map(|id| cloud.eni_by_attachment(id)) {
                ids.push(eni.id.clone());
                ids.extend(eni.attachment.as_ref().map(|attachment| attachment.instance.clone()));
            }
        }
    }
    if action == "CreateNetworkInterface" {
        ids.push("eni-*".into());
    }
    if ids.is_empty() {
        ids.push("*".into());
    }
    Ok(ids)
}

/// A resource's ARN, and its tags if it exists.
fn describe<'a>(cloud: &'a Cloud, id: &str) -> (String, Option<&'a Tags>) {
    let (kind, tags) = match id.split_once('-') {
        Some(("eni", _)) => ("network-interface", cloud.enis.get(id).map(|eni| &eni.tags)),
        Some(("i", _)) => ("instance", cloud.instance(id).ok().map(|instance| &instance.tags)),
        Some(("subnet", _)) => ("subnet", cloud.subnets.get(id).map(|subnet| &subnet.tags)),
        Some(("sg", _)) => ("security-group", None),
        _ => return (id.into(), None),
    };
    (format!("arn:aws:ec2:{REGION}:{ACCOUNT}:{kind}/{id}"), tags)
}
