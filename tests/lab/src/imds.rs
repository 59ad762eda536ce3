//! The instance metadata service, version 2 only.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::cloud::{ACCOUNT, Cloud, Instance, VPC_ID, attached_to};
use crate::http::{Request, Response};
use crate::{REGION, VPC_IPV6};

const TTL_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";

/// The access key and the session token of an instance's role.
pub fn role_credentials(instance: &Instance) -> (String, String) {
    (format!("LABROLE{}", instance.id[2..].to_uppercase()), format!("session-of-{}", instance.id))
}

#[derive(Default)]
pub struct Imds {
    /// The instance that each token is good for, and until when.
    tokens: HashMap<String, (String, Instant)>,
    /// The ENIs' addresses and prefixes that have been in an answer.
    pub listed: BTreeSet<String>,
}

fn text(status: u16, body: &str) -> Response {
    Response::new(status, "text/plain", body)
}

impl Imds {
    pub fn answer(&mut self, cloud: &Cloud, instance: &Instance, request: &Request) -> Response {
        if instance.imds_broken {
            return text(503, "Service Unavailable");
        }
        match (request.method.as_str(), request.target.as_str()) {
            ("PUT", "/latest/api/token") => self.issue_token(instance, request, cloud.now),
            ("GET", path) => {
                let grant = request
                    .header("x-aws-ec2-metadata-token")
                    .and_then(|token| self.tokens.get(token));
                let is_valid = grant
                    .is_some_and(|(holder, expiry)| *holder == instance.id && cloud.now < *expiry);
                if !is_valid && instance.imds_needs_token {
                    return text(401, "Unauthorized");
                }
                let body = look_up(&tree(cloud, instance), path);
                if ["/local-ipv4s", "-prefix"].iter().any(|end| path.ends_with(end)) {
                    self.listed.extend(body.iter().flat_map(|it| it.lines()).map(Into::into));
                }
                body.map_or_else(|| text(404, "Not Found"), |body| text(200, &body))
            }
            _ => text(405, "Method Not Allowed"),
        }
    }

    fn issue_token(&mut self, instance: &Instance, request: &Request, now: Instant) -> Response {
        let Some(seconds @ 1..=21600) =
            request.header(TTL_HEADER).and_then(|value| value.parse().ok())
        else {
            return text(400, "Bad Request");
        };
        let token = format!("token-{}", self.tokens.len());
        let mut response = text(200, &token);
        response.headers.push((TTL_HEADER, seconds.to_string()));
        self.tokens.insert(token, (instance.id.clone(), now + Duration::from_secs(seconds)));
        response
    }
}

/// A file's content, or a folder's listing.
fn look_up(tree: &BTreeMap<String, String>, path: &str) -> Option<String> {
    let path = path.strip_prefix("/latest/")?.trim_end_matches('/');
    let folder = format!("{path}/");
    let children: BTreeSet<_> = tree
        .keys()
        .filter_map(|key| key.strip_prefix(&folder)?.split_inclusive('/').next())
        .collect();
    tree.get(path).cloned().or_else(|| (!children.is_empty()).then(|| lines(children)))
}

fn lines(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join("\n")
}

fn tree(cloud: &Cloud, instance: &Instance) -> BTreeMap<String, String> {
    let seen = cloud.seen_by_imds(instance);
    let enis = attached_to(&seen.enis, &instance.id);
    let mut tree =
        BTreeMap::from([("dynamic/instance-identity/document".to_owned(), identity(instance))]);
    let mut put = |path: &str, value: String| {
        // IMDS has no empty files: an ENI without prefixes has no `ipv4-prefix`.
        if !value.is_empty() {
            tree.insert(format!("meta-data/{path}"), value);
        }
    };
    put("instance-id", instance.id.clone());
    put("instance-type", instance.limits.name.into());
    put("local-ipv4", instance.primary_ip.to_string());
    put("ipv6", lines(enis[0].ipv6));
    put("local-hostname", instance.name.clone());
    put("mac", enis[0].mac.clone());
    put("placement/availability-zone", instance.zone.clone());
    put("placement/region", REGION.into());
    put("iam/security-credentials/node", credentials(instance));
    for eni in enis {
        let Some(attachment) = &eni.attachment else { continue };
        let own_ipv4 = (!eni.lacks_ipv4).then_some(&eni.primary_ip);
        for (name, value) in [
            ("interface-id", eni.id.clone()),
            ("mac", eni.mac.clone()),
            ("owner-id", ACCOUNT.into()),
            (
                "device-number",
                if instance.imds_unnumbered { 0 } else { attachment.device_index }.to_string(),
            ),
            ("network-card", attachment.card.to_string()),
            ("subnet-id", eni.subnet.clone()),
            ("vpc-id", VPC_ID.into()),
            ("security-group-ids", lines(&eni.security_groups)),
            ("local-ipv4s", lines(own_ipv4.into_iter().chain(&eni.addresses))),
            ("ipv6s", lines(eni.ipv6)),
            ("ipv6-prefix", lines(&eni.ipv6_prefixes)),
            ("subnet-ipv6-cidr-blocks", lines(cloud.subnets[&eni.subnet].ipv6)),
            ("vpc-ipv6-cidr-blocks", lines(cloud.has_ipv6.then_some(VPC_IPV6))),
            ("ipv4-prefix", lines(&eni.prefixes)),
            ("subnet-ipv4-cidr-block", cloud.subnets[&eni.subnet].cidr.to_string()),
            ("vpc-ipv4-cidr-block", seen.ranges[0].to_string()),
            ("vpc-ipv4-cidr-blocks", lines(&seen.ranges)),
        ] {
            put(&format!("network/interfaces/macs/{}/{name}", eni.mac), value);
        }
    }
    tree
}

fn identity(instance: &Instance) -> String {
    let document = json!({
        "accountId": ACCOUNT,
        "availabilityZone": instance.zone,
        "instanceId": instance.id,
        "instanceType": instance.limits.name,
        "pendingTime": format!("{:.0}", instance.launched_at),
        "privateIp": instance.primary_ip,
        "region": REGION,
        "version": "2017-09-30",
    });
    format!("{document:#}")
}

fn credentials(instance: &Instance) -> String {
    let (key, token) = role_credentials(instance);
    let now = Timestamp::now();
    let document = json!({
        "Code": "Success",
        "Type": "AWS-HMAC",
        "AccessKeyId": key,
        "SecretAccessKey": "simulated",
        "Token": token,
        "LastUpdated": format!("{now:.0}"),
        "Expiration": format!("{:.0}", now + SignedDuration::from_hours(6)),
    });
    format!("{document:#}")
}
