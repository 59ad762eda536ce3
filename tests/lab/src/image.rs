//! OCI images, written as archives with no daemon and no registry.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::Run;

/// An image of one layer, from scratch. The same files always give the same bytes.
pub struct Image {
    name: String,
    config: Value,
    layer: Builder<Vec<u8>>,
    folders: Vec<PathBuf>,
}

/// The architecture of this machine, as OCI and Go spell it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn sha256(bytes: &[u8]) -> Result<String> {
    // An unoptimised build of a hashing crate would take seconds for each image.
    let output = Command::new("sha256sum").output_for(bytes)?;
    Ok(String::from_utf8(output.stdout)?.get(..64).context("sha256sum printed no digest")?.into())
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

impl Image {
    /// `config` holds the fields of OCI's container configuration, such as `Entrypoint`.
    pub fn new(name: &str, config: Value) -> Self {
        Self { name: name.into(), config, layer: Builder::new(Vec::new()), folders: Vec::new() }
    }

    /// The product's image, from a folder of static binaries.
    pub fn podlane(bin_dir: &Path) -> Result<Self> {
        Self::podlane_tagged(bin_dir, env!("CARGO_PKG_VERSION"))
    }

    pub(crate) fn podlane_tagged(bin_dir: &Path, tag: &str) -> Result<Self> {
        let config =
            json!({"Entrypoint": ["podlane"], "Cmd": ["agent"], "Env": ["PATH=/usr/local/bin"]});
        let mut image = Self::new(&format!("localhost/podlane:{tag}"), config);
        for program in ["podlane", "podlane-cni"] {
            image.program(&format!("usr/local/bin/{program}"), &bin_dir.join(program))?;
        }
        image.file("etc/ssl/certs/ca-certificates.crt", 0o644, &public_roots()?)?;
        Ok(image)
    }

    pub fn folder(&mut self, path: &Path, mode: u32) -> Result<()> {
        if !path.as_os_str().is_empty() && !self.folders.iter().any(|known| known == path) {
            self.parent_of(path)?;
            self.layer.append_data(&mut header(EntryType::Directory, mode, 0), path, &[][..])?;
            self.folders.push(path.into());
        }
        Ok(())
    }

    fn parent_of(&mut self, path: impl AsRef<Path>) -> Result<()> {
        path.as_ref().parent().map_or(Ok(()), |parent| self.folder(parent, 0o755))
    }

    pub fn file(&mut self, path: &str, mode: u32, content: &[u8]) -> Result<()> {
        self.parent_of(path)?;
        Ok(self.layer.append_data(
            &mut header(EntryType::Regular, mode, content.len()),
            path,
            content,
        )?)
    }

    pub fn program(&mut self, path: &str, source: &Path) -> Result<()> {
        self.file(
            path,
            0o755,
            &fs::read(source).with_context(|| format!("cannot read {}", source.display()))?,
        )
    }

    pub fn link(&mut self, path: &str, target: &str) -> Result<()> {
        self.parent_of(path)?;
        Ok(self.layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?)
    }

    /// Writes an OCI layout, with the extra manifest that `docker load` reads.
    pub fn write(self, destination: &Path) -> Result<()> {
        let mut archive = Builder::new(BufWriter::new(File::create(destination)?));
        let mut put = |path: &str, content: &[u8]| {
            archive.append_data(
                &mut header(EntryType::Regular, 0o644, content.len()),
                path,
                content,
            )
        };
        let mut blob = |kind: &str, content: &[u8]| {
            let digest = sha256(content)?;
            let path = format!("blobs/sha256/{digest}");
            put(&path, content)?;
            let media_type = format!("application/vnd.oci.image.{kind}");
            anyhow::Ok((
                json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": content.len()}),
                path,
            ))
        };
        let (layer, layer_path) = blob("layer.v1.tar", &self.layer.into_inner()?)?;
        let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config = json!({"architecture": architecture(), "os": "linux", "config": self.config, "rootfs": rootfs});
        let (config, config_path) = blob("config.v1+json", config.to_string().as_bytes())?;
        let media_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": [layer]});
        let (mut manifest, _) = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        let tag = self.name.rsplit(':').next();
        manifest["annotations"] = json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": tag});
        manifest["platform"] = json!({"architecture": architecture(), "os": "linux"});
        for (path, content) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            (
                "manifest.json",
                json!([{"Config": config_path, "RepoTags": [self.name], "Layers": [layer_path]}]),
            ),
        ] {
            put(path, content.to_string().as_bytes())?;
        }
        archive.into_inner()?.into_inner()?;
        Ok(())
    }
}

/// Returns Mozilla's root certificates. The machine's own bundle may also hold private ones, which
/// must not be shipped.
fn public_roots() -> Result<Vec<u8>> {
    let folder = fs::read_dir("/usr/share/ca-certificates/mozilla").into_iter().flatten().flatten();
    let mut files: Vec<_> = folder.map(|file| file.path()).collect();
    ensure!(!files.is_empty(), "the image needs CA roots: install the package ca-certificates");
    files.sort();
    Ok(files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?.concat())
}
