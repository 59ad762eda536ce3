//! `cargo xtask krew`: the manifest by which krew installs `kubectl podlane`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use podlane_lab::image::sha256;
use serde_json::{Value, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// The project's page on GitHub, whose release has the archives
    #[arg(long, value_name = "URL")]
    repository: String,
    /// The plugin's archives, each named kubectl-podlane-VERSION-OS-ARCHITECTURE.tar.gz
    #[arg(required = true)]
    archives: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    print!("{}", serde_saphyr::to_string(&manifest(args)?)?);
    Ok(())
}

fn manifest(Args { repository, archives }: &Args) -> Result<Value> {
    let platform = |archive: &PathBuf| {
        let name = archive.file_name().unwrap_or_default().to_string_lossy();
        let platform = name.strip_prefix(&format!("kubectl-podlane-{VERSION}-"));
        let platform = platform.and_then(|rest| rest.strip_suffix(".tar.gz")?.split_once('-'));
        let (os, arch) =
            platform.with_context(|| format!("{name} is no archive of the plugin {VERSION}"))?;
        ensure!(["linux", "darwin", "windows"].contains(&os), "krew knows no system {os:?}");
        Ok(json!({
            "selector": {"matchLabels": {"os": os, "arch": arch}},
            "uri": format!("{repository}/releases/download/v{VERSION}/{name}"),
            "sha256": sha256(&fs::read(archive)?)?,
            "bin": if os == "windows" { "kubectl-podlane.exe" } else { "kubectl-podlane" },
        }))
    };
    Ok(json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "podlane"},
        "spec": {
            "version": format!("v{VERSION}"),
            "homepage": repository,
            "shortDescription": "Inspect podlane, and migrate nodes to it",
            "description": "Shows the state of podlane's pod network, explains and tests connections, and moves nodes from the AWS VPC CNI.",
            "platforms": archives.iter().map(platform).collect::<Result<Vec<_>>>()?,
        },
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_archive_is_a_platform_with_its_address_and_its_checksum() {
        let folder = tempfile::tempdir().unwrap();
        let of = |name: &str| {
            let archives = vec![folder.path().join(name)];
            fs::write(&archives[0], "abc").unwrap();
            manifest(&Args { repository: "https://example.com/podlane".into(), archives })
        };
        let name = format!("kubectl-podlane-{VERSION}-darwin-arm64.tar.gz");
        let expected = json!([{
            "selector": {"matchLabels": {"os": "darwin", "arch": "arm64"}},
            "uri": format!("https://example.com/podlane/releases/download/v{VERSION}/{name}"),
            "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
            "bin": "kubectl-podlane",
        }]);
        assert_eq!(of(&name).unwrap()["spec"]["platforms"], expected);
        assert!(of("podlane.tar.gz").unwrap_err().to_string().contains("is no archive"));
    }
}
