//! Commands that tests run on node1.

use anyhow::{Result, ensure};
use podlane_lab::{ACCESS_KEY, EC2, REGION};

use crate::{TestLab, eventually};

impl TestLab {
    /// Waits until a `podlane` command prints all the words, whatever its exit status.
    pub fn await_output(&self, command: &str, words: &[&str]) -> Result<()> {
        eventually(command, || {
            let said = self.sh("node1", &format!("podlane {command} || true"))?;
            ensure!(
                words.iter().all(|word| said.contains(word)),
                "{words:?} are not all in\n{said}"
            );
            Ok(())
        })
    }

    /// The body of EC2's answer. It is an error if the connection closes without one.
    pub fn call_ec2(&self, parameters: &str) -> Result<String> {
        let signature = format!("--aws-sigv4 aws:amz:{REGION}:ec2 --user {ACCESS_KEY}:secret");
        self.sh("node1", &format!("curl --silent {signature} --data '{parameters}' http://{EC2}/"))
    }
}
