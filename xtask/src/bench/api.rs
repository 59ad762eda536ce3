//! Requests to the API server, without the cost of starting kubectl for each.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use podlane_lab::{Family, Lab, Netns, wait_for};
use serde_json::Value;

pub struct Api {
    proxy: Child,
    netns: Netns,
}

impl Api {
    pub fn open(lab: &Lab) -> Result<Self> {
        let proxy = lab.cluster()?.client("kubectl")?.arg("proxy").stdout(Stdio::null()).spawn()?;
        let api = Self { proxy, netns: lab.netns("aws")? };
        wait_for("kubectl's proxy", Duration::from_mins(1), || api.connect())?;
        Ok(api)
    }

    fn connect(&self) -> Result<TcpStream> {
        self.netns.enter(|| Ok(TcpStream::connect((Family::V4.loopback(), 8001))?))
    }

    /// `method` is POST or PATCH.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<()> {
        let (mut stream, mut response) = (self.connect()?, String::new());
        stream.write_all(request(method, path, body).as_bytes())?;
        stream.read_to_string(&mut response)?;
        ensure!(response.starts_with("HTTP/1.0 20"), "{method} {path}: {response}");
        Ok(())
    }

    /// Milliseconds from a patch's request until it is in force. That includes the API server's write,
    /// which comes before the watch event.
    pub fn time_patch(
        &self,
        path: &str,
        body: &Value,
        is_in_force: impl Fn() -> Result<bool>,
    ) -> Result<f64> {
        let (mut stream, start) = (self.connect()?, Instant::now());
        stream.write_all(request("PATCH", path, body).as_bytes())?;
        while !is_in_force()? {
            ensure!(start.elapsed() < Duration::from_secs(20), "the change never took effect");
            sleep(Duration::from_millis(1));
        }
        let taken = start.elapsed().as_secs_f64() * 1000.0;
        sleep(Duration::from_millis(200));
        Ok(taken)
    }
}

fn request(method: &str, path: &str, body: &Value) -> String {
    let (body, kind) =
        (body.to_string(), if method == "PATCH" { "merge-patch+json" } else { "json" });
    format!(
        "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

impl Drop for Api {
    fn drop(&mut self) {
        let _ = self.proxy.kill().and_then(|()| self.proxy.wait());
    }
}
