//! Requests to the API server through `kubectl proxy`, without the cost of starting kubectl for each.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Cluster, PATIENCE};
use crate::{Family, Netns, PodSpec, wait_for};

/// Where `kubectl proxy` listens, on the loopback address of the API server's host.
pub(super) const PROXY_PORT: u16 = 8001;

pub struct Api(pub(crate) Netns);

impl Cluster {
    /// Starts the proxy, unless it runs. It ends with the lab.
    pub fn api(&self) -> Result<Api> {
        let api = Api(self.lab.netns("aws")?);
        if api.connect(PROXY_PORT).is_err() {
            self.start_component("kubectl", "proxy --kubeconfig=@admin.conf")?;
            wait_for("kubectl's proxy", PATIENCE, || api.connect(PROXY_PORT))?;
        }
        Ok(api)
    }
}

impl Api {
    fn connect(&self, port: u16) -> Result<TcpStream> {
        self.0.enter(|| Ok(TcpStream::connect((Family::V4.loopback(), port))?))
    }

    /// Sends a request, and does not wait for the answer. A PATCH is a merge patch.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<TcpStream> {
        self.send_to_port(PROXY_PORT, method, path, body)
    }

    fn send_to_port(&self, port: u16, method: &str, path: &str, body: &Value) -> Result<TcpStream> {
        let (mut stream, body) = (self.connect(port)?, body.to_string());
        let (kind, length) =
            (if method == "PATCH" { "merge-patch+json" } else { "json" }, body.len());
        let head = format!(
            "Host: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {length}"
        );
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes())?;
        Ok(stream)
    }

    /// Returns the answer's body unparsed. Any status other than a success is an error.
    pub fn call_for_text(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        self.call_port(PROXY_PORT, method, path, body)
    }

    pub(super) fn call_port(
        &self,
        port: u16,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<String> {
        let mut response = String::new();
        self.send_to_port(port, method, path, body)?.read_to_string(&mut response)?;
        ensure!(response.starts_with("HTTP/1.0 20"), "{method} {path}: {response}");
        Ok(response.split_once("\r\n\r\n").context("it has no body")?.1.into())
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.call_for_text(method, path, body)?)?)
    }

    /// Creates an object of any kind, and returns the text of what the server has stored.
    pub fn create(&self, object: &Value) -> Result<String> {
        self.call_for_text("POST", &collection_of(object), object)
    }

    /// Merges `patch` into an object, or into its subresource `status` if the patch has that field.
    pub fn patch(&self, object: &Value, patch: &Value) -> Result<()> {
        let subresource = if patch.get("status").is_some() { "/status" } else { "" };
        self.call_for_text("PATCH", &(path_of(object) + subresource), patch).map(drop)
    }

    /// The object as the server has it now.
    pub fn get(&self, object: &Value) -> Result<Value> {
        self.call("GET", &path_of(object), &Value::Null)
    }

    /// Deletes an object with no grace period.
    pub fn delete(&self, object: &Value) -> Result<()> {
        self.call_for_text("DELETE", &path_of(object), &json!({"gracePeriodSeconds": 0})).map(drop)
    }

    /// Creates a namespace, and the ServiceAccount that the controller manager would give it.
    pub fn create_namespace(&self, name: &str, labels: &Value) -> Result<Value> {
        let metadata = json!({"name": name, "labels": labels});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        self.create(&namespace)?;
        let account = json!({"metadata": {"name": "default"}});
        self.call("POST", &format!("/api/v1/namespaces/{name}/serviceaccounts"), &account)?;
        Ok(namespace)
    }

    /// Creates a pod's object, and returns what kubelet would tell the runtime about it.
    pub fn create_pod(&self, namespace: &str, pod: &Value) -> Result<PodSpec> {
        let created = self.call("POST", &format!("/api/v1/namespaces/{namespace}/pods"), pod)?;
        let [name, uid] = ["name", "uid"].map(|key| created["metadata"][key].as_str());
        let spec = PodSpec::from(name.unwrap_or_default());
        Ok(PodSpec { namespace: namespace.into(), uid: uid.map(Into::into), ..spec })
    }

    /// The objects of this one's kind, in its namespace if it names one.
    pub fn list_like(&self, object: &Value) -> Result<Vec<Value>> {
        self.list(&collection_of(object))
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.call("GET", path, &Value::Null)?["items"].take())?)
    }
}

/// The name of an object's kind in paths.
pub(super) fn plural_of(object: &Value) -> String {
    let kind = object["kind"].as_str().unwrap_or_default().to_lowercase();
    kind.strip_suffix('y').map_or_else(|| format!("{kind}s"), |stem| format!("{stem}ies"))
}

/// The path at which objects of this one's kind and namespace are created.
fn collection_of(object: &Value) -> String {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("namespaces/{name}/"));
    format!("/{root}/{version}/{}{}", scope.unwrap_or_default(), plural_of(object))
}

fn path_of(object: &Value) -> String {
    format!("{}/{}", collection_of(object), object["metadata"]["name"].as_str().unwrap_or_default())
}
