//! etcd, the API server, the controller manager and the scheduler.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use super::{Cluster, PATIENCE, TOKEN};
use crate::{API_SERVER, Run, tools, wait_for};

impl Cluster {
    /// In `flags`, `@` stands for the cluster's folder.
    pub(super) fn start_component(&self, program: &str, flags: &str) -> Result<()> {
        let flags = flags.replace('@', &self.file("").to_string_lossy());
        self.lab
            .service("aws", program)?
            .launcher(tools::find(program)?)?
            .args(flags.split_whitespace())
            .run()
            .map(drop)
    }

    pub(super) fn start_control_plane(&self) -> Result<()> {
        fs::write(self.file("tokens.csv"), format!("{TOKEN},admin,admin,system:masters\n"))?;
        fs::write(self.file("admin.conf"), self.kubeconfig(None))?;
        let key = Command::new("openssl")
            .args(["ecparam", "-name", "prime256v1", "-genkey", "-noout"])
            .run()?;
        fs::write(self.file("accounts.key"), key)?;
        // kubeadm sets this interval too. Without it, the API server sends no bookmark for an idle kind.
        self.start_component("etcd", "--data-dir=@etcd --unsafe-no-fsync --log-level=warn --experimental-watch-progress-notify-interval=5s")?;
        self.start_api_server()?;
        let common = "--kubeconfig=@admin.conf --leader-elect=false --secure-port=0 --kube-api-qps=200 --kube-api-burst=400";
        self.start_component("kube-scheduler", common)?;
        let accounts =
            "--service-account-private-key-file=@accounts.key --root-ca-file=@apiserver.crt";
        self.start_component("kube-controller-manager", &format!("{common} {accounts}"))
    }

    /// Starts the API server, and waits until it is ready. It makes its own certificate at its
    /// first start.
    pub fn start_api_server(&self) -> Result<()> {
        let (address, range) = (self.api_server(), self.spec.service_range.to_string());
        let ranges =
            self.families.list().iter().map(|family| family.twin_range(&range).to_string());
        let ranges: Vec<_> = ranges.collect();
        // The API server's own comparison of its cache with etcd would count among the lists that agents cause.
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --cert-dir=@ --secure-port=443
             --bind-address={address} --advertise-address={address} --service-cluster-ip-range={}
             --token-auth-file=@tokens.csv --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction
             --allow-privileged --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://{API_SERVER}
             --service-account-key-file=@accounts.key --service-account-signing-key-file=@accounts.key
             --feature-gates=MutatingAdmissionPolicy=true,DetectCacheInconsistency=false
             --runtime-config=admissionregistration.k8s.io/v1beta1=true",
            ranges.join(","),
        );
        self.start_component("kube-apiserver", &flags)?;
        let server = self.lab.service("aws", "kube-apiserver")?;
        let answers = || {
            if server.pid().is_some() {
                self.run("get --raw /readyz").map(|_| true)
            } else {
                Ok(false)
            }
        };
        let ready = wait_for("the API server", PATIENCE, answers)
            .and_then(|ready| ready.then_some(()).context("it exited"));
        ready.with_context(|| format!("the API server's log ends:\n{}", server.log_tail(10)))
    }

    pub fn stop_api_server(&self) -> Result<()> {
        self.lab.service("aws", "kube-apiserver")?.kill()
    }
}
