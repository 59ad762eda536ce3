//! The programs of a cluster: from the PATH, else conda-forge, else their makers' releases.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use podlane_lab::image::{architecture, sha256};
use podlane_lab::{Run, tools};

use super::{conda_forge, containerd, debian};
use crate::process::RunWithOutput;

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.6.5";
const COREDNS: &str = "1.12.1";
const HELM: &str = "3.19.0";

fn prefix() -> PathBuf {
    tools::folder().join("kubernetes")
}

/// Gets those of `programs` that are missing.
fn provide(
    programs: &[&str],
    packages: &[&str],
    from_makers: impl Fn(&str) -> Result<()>,
) -> Result<()> {
    let missing: Vec<_> =
        programs.iter().copied().filter(|program| tools::find(program).is_err()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    conda_forge(&prefix(), packages).or_else(|error| {
        eprintln!("{error:#}");
        let fetched = missing.iter().try_for_each(|program| from_makers(program));
        fetched.with_context(|| {
            format!("cannot get {}; install micromamba, or put it on the PATH", missing.join(", "))
        })
    })
}

pub fn kubernetes() -> Result<()> {
    super::lab()?;
    super::packaging()?;
    debian::install(&[("openssl", "openssl")])?;
    if !tools::cni_plugin("tuning").exists() {
        debian::unpack(&["runc", "catatonit", "busybox-static", "containernetworking-plugins"])?;
    }
    containerd::both_versions()?;
    let programs = [
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kubelet",
        "kube-proxy",
        "kubectl",
    ];
    let packages =
        ["server", "node", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
    provide(&programs, &packages.each_ref().map(String::as_str), |program| {
        let url = format!(
            "https://dl.k8s.io/release/v{KUBERNETES}/bin/linux/{}/{program}",
            architecture()
        );
        place(program, &download(&url, &format!("{url}.sha256"))?)
    })?;
    provide(&["etcd"], &["etcd"], |program| {
        let release = format!("https://github.com/etcd-io/etcd/releases/download/v{ETCD}");
        let url = format!("{release}/etcd-v{ETCD}-linux-{}.tar.gz", architecture());
        place_from_archive(program, &download(&url, &format!("{release}/SHA256SUMS"))?)
    })
}

pub fn helm() -> Result<()> {
    provide(&["helm"], &["kubernetes-helm"], |program| {
        let url = format!("https://get.helm.sh/helm-v{HELM}-linux-{}.tar.gz", architecture());
        place_from_archive(program, &download(&url, &format!("{url}.sha256sum"))?)
    })
}

pub fn coredns() -> Result<()> {
    provide(&["coredns"], &["coredns"], |program| {
        let release = format!("https://github.com/coredns/coredns/releases/download/v{COREDNS}");
        let url = format!("{release}/coredns_{COREDNS}_linux_{}.tgz", architecture());
        place_from_archive(program, &download(&url, &format!("{url}.sha256"))?)
    })
}

pub fn actionlint() -> Result<()> {
    provide(&["actionlint"], &["actionlint"], |_| {
        go_install("github.com/rhysd/actionlint/cmd/actionlint@v1.7.7")
    })
}

/// Gets cnitool, of which the CNI project publishes no binary.
pub fn cnitool() -> Result<()> {
    provide(&["cnitool"], &["cni"], |_| {
        go_install("github.com/containernetworking/cni/cnitool@v1.3.0")
    })
}

fn go_install(module: &str) -> Result<()> {
    eprintln!("Building {module} with Go");
    Command::new("go")
        .args(["install", module])
        .env("GOBIN", prefix().join("bin"))
        .run_with_output()
}

/// Downloads a file whose SHA-256 is among those at `sums`.
fn download(url: &str, sums: &str) -> Result<Vec<u8>> {
    debian::install(&[("curl", "curl")])?;
    eprintln!("Downloading {url}");
    let curl = |url: &str| {
        let output = Command::new("curl")
            .args(["--fail", "--silent", "--show-error", "--location", url])
            .output()?;
        ensure!(
            output.status.success(),
            "{url}: {}",
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(output.stdout)
    };
    let content = curl(url)?;
    ensure!(
        String::from_utf8(curl(sums)?)?.contains(&sha256(&content)?),
        "{url} does not match its checksum"
    );
    Ok(content)
}

fn place_from_archive(program: &str, archive: &[u8]) -> Result<()> {
    let output = Command::new("tar")
        .args(["-xzO", "--wildcards", &format!("*{program}")])
        .output_for(archive)?;
    ensure!(output.status.success(), "the archive holds no {program}");
    place(program, &output.stdout)
}

fn place(program: &str, content: &[u8]) -> Result<()> {
    let path = prefix().join("bin").join(program);
    fs::create_dir_all(prefix().join("bin"))?;
    fs::write(&path, content)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}
