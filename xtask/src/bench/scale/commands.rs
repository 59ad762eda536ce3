//! How long a developer waits for `kubectl podlane` in a large cluster.

use std::time::Instant;

use anyhow::{Result, ensure};
use podlane_lab::{Lab, Run};

use super::pods::namespace_name;
use crate::bench::report::Report;

const TIMEOUT_SECONDS: f64 = 2.0;

pub fn measure(lab: &Lab, title: &str, report: &mut Report) -> Result<()> {
    let (cluster, hanging) = (lab.cluster()?, namespace_name(0));
    for namespace in ["default", &hanging] {
        cluster.run(&format!("create rolebinding developer --clusterrole podlane-namespace-reader --user developer -n {namespace}"))?;
    }
    let kubeconfig = cluster.kubeconfig_of("developer")?;
    let time = |line: &str, succeeds: bool| {
        let (mut command, start) = (cluster.client("kubectl")?, Instant::now());
        let ran = command
            .env("KUBECONFIG", &kubeconfig)
            .arg("podlane")
            .args(line.split(' '))
            .output_for(b"")?;
        let said = String::from_utf8_lossy(&ran.stderr);
        ensure!(
            if succeeds { ran.status.success() } else { said.contains("did not answer") },
            "{line}: {said}"
        );
        Ok(start.elapsed().as_secs_f64())
    };
    for command in ["flows", "policies", "top", "traffic"] {
        let samples =
            (0..3).map(|_| time(&format!("{command} -n default"), true)).collect::<Result<_>>()?;
        report.add_own(&format!("A developer's `{command}`, {title}"), "s", samples, Some(3.0));
    }
    // No node of that namespace's pods exists.
    let waited = time(&format!("flows -n {hanging} --timeout {TIMEOUT_SECONDS}"), false)?;
    let measure = format!(
        "`flows` with a timeout of {TIMEOUT_SECONDS} s, while all the namespace's nodes hang, {title}"
    );
    report.add_own(&measure, "s", vec![waited], Some(3.0 + TIMEOUT_SECONDS));
    Ok(())
}
