//! The two services that give a ServiceAccount a role: STS, for IRSA, and the Pod Identity agent.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener};
use std::thread;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::Lab;
use crate::http::{Request, Response};

/// The only token that either service accepts.
pub const TOKEN: &str = "token-of-the-service-account";
/// The access keys that they hand out.
pub const IRSA_KEY: &str = "LABIRSAACCESSKEY";
pub const POD_IDENTITY_KEY: &str = "LABPODIDENTITYACCESSKEY";

fn expiration() -> String {
    format!("{:.0}", Timestamp::now() + SignedDuration::from_hours(1))
}

/// Answers a request that is for STS. It shares EC2's address.
pub(crate) fn sts(request: &Request) -> Option<Response> {
    let form: BTreeMap<_, _> = form_urlencoded::parse(&request.body).collect();
    form.get("Action").filter(|action| *action == "AssumeRoleWithWebIdentity")?;
    if form.get("WebIdentityToken").is_none_or(|token| token != TOKEN) {
        let error = "<Code>InvalidIdentityToken</Code><Message>No OpenIDConnect provider found in your account</Message>";
        return Some(Response::new(
            400,
            "text/xml",
            format!("<ErrorResponse><Error>{error}</Error></ErrorResponse>"),
        ));
    }
    let body = format!(
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
         <AccessKeyId>{IRSA_KEY}</AccessKeyId><SecretAccessKey>simulated</SecretAccessKey>\
         <SessionToken>session</SessionToken><Expiration>{}</Expiration>\
         </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>",
        expiration()
    );
    Some(Response::new(200, "text/xml", body))
}

fn pod_identity(request: &Request) -> Response {
    if request.header("authorization") != Some(TOKEN) {
        return Response::new(400, "text/plain", "Service account token cannot be validated");
    }
    let body = json!({"AccessKeyId": POD_IDENTITY_KEY, "SecretAccessKey": "simulated", "Token": "session", "Expiration": expiration()});
    Response::new(200, "application/json", body.to_string())
}

impl Lab {
    /// Serves Pod Identity on a node's loopback address until this process ends. Returns the URL.
    pub fn serve_pod_identity(&self, node: &str) -> Result<String> {
        let listener =
            self.netns(node)?.enter(|| Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?))?;
        let url = format!("http://{}/v1/credentials", listener.local_addr()?);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // An error affects only this client.
                Request::read(&stream).map(|request| pod_identity(&request).send(&stream)).ok();
            }
        });
        Ok(url)
    }
}
