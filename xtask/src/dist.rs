//! `cargo xtask dist`: makes the files of a release.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use podlane_lab::image::{Image, sha256};
use podlane_lab::{Run, tools};

use crate::architecture::Architecture;
use crate::build::{self, Binaries, PROGRAMS};
use crate::{generate, setup};

#[derive(clap::Args)]
pub struct Args {
    /// Where to put the files [default: dist, in the repository]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// The repository that you will push the image to, for the chart and the manifest to name
    #[arg(long, value_name = "NAME")]
    image_repository: Option<String>,
    /// Where docs/alerts.md will be published, for the chart's alerts to link to
    #[arg(long, value_name = "URL")]
    runbook_url: Option<String>,
    /// Build for amd64 and arm64, and make one image index of both
    #[arg(long)]
    all_architectures: bool,
    #[command(flatten)]
    binaries: Binaries,
}

const RELEASE: &str = concat!("podlane-", env!("CARGO_PKG_VERSION"));

pub fn run(args: &Args) -> Result<()> {
    setup::packaging()?;
    let out = args.out.clone().unwrap_or_else(|| tools::repository().join("dist"));
    fs::create_dir_all(&out)?;
    let (mut names, mut images) = (Vec::new(), Vec::new());
    for architecture in
        if args.all_architectures { Architecture::ALL.into() } else { vec![Architecture::native()] }
    {
        let bin_dir = if architecture == Architecture::native() {
            args.binaries.optimised_folder()?
        } else {
            build::cross(architecture)?
        };
        let [tarball, image] = ["tar.gz", "oci.tar"]
            .map(|ending| format!("{RELEASE}-linux-{}.{ending}", architecture.name));
        pack(&bin_dir, &out.join(&tarball))?;
        let make = || anyhow::Ok(Image::podlane(&bin_dir)?.for_architecture(architecture.name));
        make()?.write(&out.join(&image))?;
        images.push(make()?);
        names.extend([tarball, image]);
    }
    if args.all_architectures {
        let index = format!("{RELEASE}.oci.tar");
        Image::write_index(images, &out.join(&index))?;
        names.push(index);
    }

    package_chart(args, &out)?;
    let values =
        args.image_repository.as_ref().map(|name| format!("--set-literal=image.repository={name}"));
    fs::write(out.join(format!("{RELEASE}.yaml")), generate::manifest(values.as_slice())?)?;
    names.extend(["tgz", "yaml"].map(|ending| format!("{RELEASE}.{ending}")));

    let mut sums = String::new();
    for name in &names {
        writeln!(sums, "{}  {name}", sha256(&fs::read(out.join(name))?)?)?;
        println!("{}", out.join(name).display());
    }
    Ok(fs::write(out.join("SHA256SUMS"), sums)?)
}

fn pack(bin_dir: &Path, tarball: &Path) -> Result<()> {
    (Command::new("tar")
        .args("--create --gzip --dereference --owner=0 --group=0 --mtime=@0 --file".split(' ')))
    .arg(tarball)
    .arg("--directory")
    .arg(bin_dir)
    .args(PROGRAMS)
    .arg("--directory")
    .arg(tools::repository())
    .arg("LICENSE")
    .run()
    .map(drop)
}

/// The packaged chart has the image's repository and the runbook's URL as its defaults.
fn package_chart(args: &Args, out: &Path) -> Result<()> {
    let copy = tempfile::tempdir()?;
    Command::new("cp")
        .arg("-R")
        .arg(tools::repository().join("deploy/chart"))
        .arg(copy.path())
        .run()?;
    let (chart, values) = (copy.path().join("chart"), copy.path().join("chart/values.yaml"));
    let mut text = fs::read_to_string(&values)?;
    for (key, default, value) in [
        ("repository", "localhost/podlane", &args.image_repository),
        ("runbookUrl", "\"\"", &args.runbook_url),
    ] {
        if let Some(value) = value {
            text = text.replace(
                &format!("{key}: {default}"),
                &format!("{key}: {}", serde_json::json!(value)),
            );
        }
    }
    fs::write(&values, text)?;
    Command::new(tools::find("helm")?)
        .arg("package")
        .arg(chart)
        .arg("--destination")
        .arg(out)
        .run()
        .map(drop)
}
