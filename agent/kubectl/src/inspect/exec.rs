//! Runs podlane's commands in an agent's container, over the one client and so with the caller's rights.

use anyhow::{Context, Error, Result, anyhow, bail};
use futures::future::join3;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{AttachParams, AttachedProcess},
    client::UpgradeConnectionError,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

pub const CONTAINER: &str = "agent";

pub async fn start(pods: &Api<Pod>, pod: &str, arguments: &[&str]) -> Result<AttachedProcess> {
    let params =
        AttachParams::default().container(CONTAINER).stdin(true).max_stdout_buf_size(1 << 16);
    match pods.exec(pod, [&["podlane"], arguments].concat(), &params).await {
        Err(kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(status))) => {
            let advice = "you need the verbs get and create on pods/exec in the agents' namespace";
            let advice =
                if status.as_u16() == 403 { advice } else { "no command can run in the agent" };
            bail!("the API server answers {status}; {advice}")
        }
        started => Ok(started?),
    }
}

async fn read_all(stream: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(mut stream) = stream {
        // The command's status says whether it has ended well.
        let _ = stream.read_to_end(&mut bytes).await;
    }
    bytes
}

/// Reads the command's standard error, and waits for its end.
pub fn outcome(process: &mut AttachedProcess) -> impl Future<Output = Result<()>> + use<> {
    let (stderr, status) = (process.stderr(), process.take_status());
    async {
        let said = read_all(stderr).await;
        let status = status.context("its status has been read already")?.await;
        let status = status.context("the connection to the agent has broken")?;
        if status.status.as_deref() == Some("Success") {
            return Ok(());
        }
        Err(failure(&String::from_utf8_lossy(&said), status.message.as_deref()))
    }
}

fn failure(stderr: &str, message: Option<&str>) -> Error {
    let line = stderr.lines().next().or(message).unwrap_or("the command has failed");
    anyhow!("{}", line.trim_start_matches("error: "))
}

/// Returns what the command prints. `status` and `doctor` print their findings and then fail, so only a
/// failure that printed nothing is an error.
pub async fn finish(mut process: AttachedProcess, input: &[u8]) -> Result<Vec<u8>> {
    let stdin = process.stdin();
    let feed = async {
        if let Some(mut stdin) = stdin {
            // These fail only if the command has ended, and then what it has said is the better error.
            let _ = stdin.write_all(input).await;
            let _ = stdin.shutdown().await;
        }
    };
    let (printed, outcome, ()) =
        join3(read_all(process.stdout()), outcome(&mut process), feed).await;
    if printed.is_empty() { outcome.map(|()| printed) } else { Ok(printed) }
}
