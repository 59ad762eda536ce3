//! `cargo xtask dist`: makes the files of a release.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use podlane_lab::image::{Image, architecture, sha256};
use podlane_lab::{Run, tools};

use crate::build::{Binaries, PROGRAMS};
use crate::{generate, setup};

#[derive(clap::Args)]
pub struct Args {
    /// Where to put the files [default: dist, in the repository]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// The repository that you will push the image to, for the manifest to name
    #[arg(long, value_name = "NAME")]
    image_repository: Option<String>,
    #[command(flatten)]
    binaries: Binaries,
}

pub fn run(args: &Args) -> Result<()> {
    setup::packaging()?;
    let bin_dir = args.binaries.folder()?;
    let out = args.out.clone().unwrap_or_else(|| tools::repository().join("dist"));
    fs::create_dir_all(&out)?;
    let release = concat!("podlane-", env!("CARGO_PKG_VERSION"));
    let names = [
        format!("{release}-linux-{}.tar.gz", architecture()),
        format!("{release}-linux-{}.oci.tar", architecture()),
        format!("{release}.tgz"),
        format!("{release}.yaml"),
    ];
    let [tarball, image, _, manifest] = names.each_ref().map(|name| out.join(name));

    (Command::new("tar").args([
        "--create",
        "--gzip",
        "--dereference",
        "--owner=0",
        "--group=0",
        "--mtime=@0",
        "--file",
    ]))
    .arg(tarball)
    .arg("--directory")
    .arg(&bin_dir)
    .args(PROGRAMS)
    .arg("--directory")
    .arg(tools::repository())
    .arg("LICENSE")
    .run()?;
    Image::podlane(&bin_dir)?.write(&image)?;
    let chart = tools::repository().join("deploy/chart");
    Command::new(tools::find("helm")?)
        .arg("package")
        .arg(chart)
        .arg("--destination")
        .arg(&out)
        .run()?;
    let values =
        args.image_repository.as_ref().map(|name| format!("--set-literal=image.repository={name}"));
    fs::write(manifest, generate::manifest(values.as_slice())?)?;

    let mut sums = String::new();
    for name in &names {
        writeln!(sums, "{}  {name}", sha256(&fs::read(out.join(name))?)?)?;
        println!("{}", out.join(name).display());
    }
    Ok(fs::write(out.join("SHA256SUMS"), sums)?)
}
