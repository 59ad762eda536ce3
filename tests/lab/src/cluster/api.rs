//! Requests to the API server through `kubectl proxy`, without the cost of starting kubectl for each.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Cluster, PATIENCE};
use crate::{Family, Netns, PodSpec, wait_for};

pub struct Api(pub(crate) Netns);

impl Cluster {
    /// Starts the proxy, unless it runs. It ends with the lab.
    pub fn api(&self) -> Result<Api> {
        let api = Api(self.lab.netns("aws")?);
        if api.connect().is_err() {
            self.start_component("kubectl", "proxy --kubeconfig=@admin.conf")?;
            wait_for("kubectl's proxy", PATIENCE, || api.connect())?;
        }
        Ok(api)
    }
}

impl Api {
    fn connect(&self) -> Result<TcpStream> {
        self.0.enter(|| Ok(TcpStream::connect((Family::V4.loopback(), 8001))?))
    }

    /// Sends a request, and does not wait for the answer. A PATCH is a merge patch.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<TcpStream> {
        let (mut stream, body) = (self.connect()?, body.to_string());
        let (kind, length) =
            (if method == "PATCH" { "merge-patch+json" } else { "json" }, body.len());
        let head = format!(
            "Host: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {length}"
        );
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes())?;
        Ok(stream)
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let mut response = String::new();
        self.send(method, path, body)?.read_to_string(&mut response)?;
        ensure!(response.starts_with("HTTP/1.0 20"), "{method} {path}: {response}");
        Ok(serde_json::from_str(response.split_once("\r\n\r\n").context("it has no body")?.1)?)
    }

    /// Creates a pod's object, and returns what kubelet would tell the runtime about it.
    pub fn create_pod(&self, namespace: &str, pod: &Value) -> Result<PodSpec> {
        let created = self.call("POST", &format!("/api/v1/namespaces/{namespace}/pods"), pod)?;
        let [name, uid] = ["name", "uid"].map(|key| created["metadata"][key].as_str());
        let spec = PodSpec::from(name.unwrap_or_default());
        Ok(PodSpec { namespace: namespace.into(), uid: uid.map(Into::into), ..spec })
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.call("GET", path, &Value::Null)?["items"].take())?)
    }
}
