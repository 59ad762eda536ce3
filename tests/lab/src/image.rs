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
    architecture: &'static str,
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
        Self {
            name: name.into(),
            architecture: architecture(),
            config,
            layer: Builder::new(Vec::new()),
            folders: Vec::new(),
        }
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

    /// Says that its programs are for another machine than this one.
    #[must_use]
    pub fn for_architecture(self, architecture: &'static str) -> Self {
        Self { architecture, ..self }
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
        let (mut layout, name) = (Layout::create(destination)?, self.name.clone());
        let (manifest, [config, layer]) = self.add_to(&mut layout)?;
        let for_docker = json!([{"Config": config, "RepoTags": [name], "Layers": [layer]}]);
        layout.put("manifest.json", for_docker.to_string().as_bytes())?;
        layout.finish(&name, manifest)
    }

    /// Writes an OCI layout with one index, from which a runtime picks the image for its machine.
    pub fn write_index(images: Vec<Self>, destination: &Path) -> Result<()> {
        let name = images.first().context("an index needs an image")?.name.clone();
        let mut layout = Layout::create(destination)?;
        let manifests = images
            .into_iter()
            .map(|image| Ok(image.add_to(&mut layout)?.0))
            .collect::<Result<Vec<_>>>()?;
        let index = json!({"schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": manifests});
        let (index, _) = layout.blob("index.v1+json", index.to_string().as_bytes())?;
        layout.finish(&name, index)
    }

    /// Returns the descriptor of its manifest, and the paths of its configuration and its layer.
    fn add_to(self, layout: &mut Layout) -> Result<(Value, [String; 2])> {
        let (layer, layer_path) = layout.blob("layer.v1.tar", &self.layer.into_inner()?)?;
        let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config = json!({"architecture": self.architecture, "os": "linux", "config": self.config, "rootfs": rootfs});
        let (config, config_path) = layout.blob("config.v1+json", config.to_string().as_bytes())?;
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type("manifest.v1+json"), "config": config, "layers": [layer]});
        let (mut manifest, _) = layout.blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["platform"] = json!({"architecture": self.architecture, "os": "linux"});
        Ok((manifest, [config_path, layer_path]))
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

/// An archive of an OCI layout that is being written.
struct Layout(Builder<BufWriter<File>>);

impl Layout {
    fn create(destination: &Path) -> Result<Self> {
        Ok(Self(Builder::new(BufWriter::new(File::create(destination)?))))
    }

    fn put(&mut self, path: &str, content: &[u8]) -> Result<()> {
        Ok(self.0.append_data(
            &mut header(EntryType::Regular, 0o644, content.len()),
            path,
            content,
        )?)
    }

    /// Returns the blob's descriptor and its path.
    fn blob(&mut self, kind: &str, content: &[u8]) -> Result<(Value, String)> {
        let digest = sha256(content)?;
        let path = format!("blobs/sha256/{digest}");
        self.put(&path, content)?;
        Ok((
            json!({"mediaType": media_type(kind), "digest": format!("sha256:{digest}"), "size": content.len()}),
            path,
        ))
    }

    fn finish(mut self, name: &str, mut root: Value) -> Result<()> {
        root["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.rsplit(':').next()});
        self.put("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
        self.put(
            "index.json",
            json!({"schemaVersion": 2, "manifests": [root]}).to_string().as_bytes(),
        )?;
        self.0.into_inner()?.into_inner()?;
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
