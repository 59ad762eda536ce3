//! A company's network, in which AWS is reached only through a proxy and under a private CA.
//!
//! The proxy is tinyproxy, and socat puts TLS in front of EC2 and STS.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;

use crate::{EC2, Lab, Run, tools, wait_for};

/// No route leads here from the VPC.
const BEHIND_THE_PROXY: &str = "198.51.100.77";
const PORT: u16 = 3128;

impl Lab {
    /// Starts both programs, and returns the variables that an agent needs to reach AWS through them.
    pub fn start_proxy(&self) -> Result<BTreeMap<&'static str, String>> {
        let folder = self.folder().display();
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2";
        self.sh("aws", &format!(
            "cd {folder}; ip address add {BEHIND_THE_PROXY} dev lo
            openssl req -x509 {key} -subj /CN=company -keyout ca.key -out ca.pem
            openssl req -x509 {key} -subj /CN=aws -keyout aws.key -out aws.pem -CA ca.pem -CAkey ca.key \\
                -addext subjectAltName=IP:{BEHIND_THE_PROXY} -addext basicConstraints=CA:FALSE"
        ))?;
        let front = format!(
            "OPENSSL-LISTEN:443,bind={BEHIND_THE_PROXY},fork,verify=0,cert={folder}/aws.pem,key={folder}/aws.key"
        );
        self.service("aws", "tls")?
            .launcher(tools::find("socat")?)?
            .args([front, format!("TCP:{EC2}:80")])
            .run()?;
        let settings = self.folder().join("tinyproxy.conf");
        fs::write(&settings, format!("Listen {EC2}\nPort {PORT}\nTimeout 60\nLogLevel Connect\n"))?;
        self.service("aws", "proxy")?
            .launcher(tools::find("tinyproxy")?)?
            .args(["-d", "-c"])
            .arg(settings)
            .run()?;
        let aws = self.netns("aws")?;
        for address in [format!("{EC2}:{PORT}"), format!("{BEHIND_THE_PROXY}:443")] {
            wait_for(&address, Duration::from_mins(1), || {
                aws.enter(|| Ok(TcpStream::connect(&address)?))
            })?;
        }
        let (proxy, endpoint) =
            (format!("http://{EC2}:{PORT}"), format!("https://{BEHIND_THE_PROXY}"));
        Ok(BTreeMap::from([
            ("HTTPS_PROXY", proxy.clone()),
            ("HTTP_PROXY", proxy),
            ("AWS_CA_BUNDLE", format!("{folder}/ca.pem")),
            ("AWS_ENDPOINT_URL_EC2", endpoint.clone()),
            ("AWS_ENDPOINT_URL_STS", endpoint),
        ]))
    }
}
