//! Runs `podlane answer` in an agent's container, over the one client and so with the caller's rights.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::future::try_join;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{AttachParams, AttachedProcess},
    client::UpgradeConnectionError,
};
use podlane_messages::question::Question;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

pub const CONTAINER: &str = "agent";
const BUFFER_BYTES: usize = 1 << 16;

/// Hands the command's output to `take` as it comes, and fails if there is none for as long as `patience`.
pub async fn run(
    pods: &Api<Pod>,
    pod: &str,
    question: &Question,
    patience: Duration,
    mut take: impl FnMut(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let is_silent = |_| anyhow!("it was silent for {} s", patience.as_secs());
    let mut process = timeout(patience, start(pods, pod)).await.map_err(is_silent)??;
    // A stream ends when its input closes, so that is kept until the end.
    let (mut input, mut output) =
        process.stdin().zip(process.stdout()).context("it has no pipes")?;
    let converse = async {
        // This fails only if the command has ended, and then what it has said is the better error.
        let _ = input.write_all(&[serde_json::to_vec(question)?, b"\n".into()].concat()).await;
        loop {
            let mut bytes = Vec::with_capacity(BUFFER_BYTES);
            if timeout(patience, output.read_buf(&mut bytes)).await.map_err(is_silent)?? == 0 {
                return Ok(());
            }
            take(bytes)?;
        }
    };
    try_join(converse, outcome(&mut process)).await.map(drop)
}

async fn start(pods: &Api<Pod>, pod: &str) -> Result<AttachedProcess> {
    let params =
        AttachParams::default().container(CONTAINER).stdin(true).max_stdout_buf_size(BUFFER_BYTES);
    match pods.exec(pod, ["podlane", "answer"], &params).await {
        Err(kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(status))) => {
            let advice = "you need the verbs get and create on pods/exec in the agents' namespace";
            let advice =
                if status.as_u16() == 403 { advice } else { "no command can run in the agent" };
            bail!("the API server answers {status}; {advice}")
        }
        started => Ok(started?),
    }
}

/// Reads the command's standard error, and waits for its end.
async fn outcome(process: &mut AttachedProcess) -> Result<()> {
    let (mut said, (mut stderr, status)) =
        (Vec::new(), process.stderr().zip(process.take_status()).context("it has no pipes")?);
    // The command's status says whether it has ended well.
    let _ = stderr.read_to_end(&mut said).await;
    let status = status.await.context("the connection to the agent has broken")?;
    if status.status.as_deref() == Some("Success") {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&said);
    let complaint =
        said.lines().find_map(|line| line.strip_prefix("error: ")).or(said.lines().next());
    bail!("{}", complaint.or(status.message.as_deref()).unwrap_or("the command has failed"))
}
