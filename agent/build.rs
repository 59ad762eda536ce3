//! Compiles the eBPF programs with the stable toolchain, for the agent to embed: once for each IP
//! family.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

const TARGET: &str = "bpfel-unknown-none";
const SET_UP: &str = "Run `cargo xtask setup` in a checkout of podlane, which installs it";

fn main() -> ExitCode {
    for (variable, features) in [("PODLANE_EBPF_IPV4", ""), ("PODLANE_EBPF_IPV6", "ipv6")] {
        match build(variable, features) {
            Ok(object) => println!("cargo::rustc-env={variable}={}", object.display()),
            Err(message) => {
                println!("cargo::error={message}");
                return ExitCode::FAILURE;
            }
        }
    }
    for source in ["../ebpf/src", "../ebpf/abi/src", "../ebpf/Cargo.toml"] {
        println!("cargo::rerun-if-changed={source}");
    }
    ExitCode::SUCCESS
}

/// Returns a copy of the object, since the next build overwrites it. The copy has the BTF, and lacks
/// the DWARF that the BTF was made from, which is three quarters of the file.
fn build(name: &str, features: &str) -> Result<PathBuf, String> {
    let tools = tools()?;
    let out_dir = PathBuf::from(variable("OUT_DIR")?);
    let (target_dir, _lock) = shared_target_dir(&out_dir)?;
    let flags = [
        format!("--cfg=bpf_target_arch=\"{}\"", variable("CARGO_CFG_TARGET_ARCH")?),
        format!("-Clinker={}", linker(&tools)?.display()),
        "-Clink-arg=--btf".to_owned(),
        // Otherwise every struct is cleared and moved by a loop over its bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
    ];
    let status = Command::new(variable("CARGO")?)
        .args(["build", "--locked", "--package=podlane-ebpf", "--profile=bpf", "-Zbuild-std=core"])
        .args(["--features", features, "--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        // No toolchain ships `core` for this target, and building it is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", core_source(&tools)?)
        // An incremental build inlines less, and the verifier refuses the result.
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err("the eBPF programs did not compile".to_owned());
    }
    let copy = out_dir.join(name);
    let status =
        Command::new(Path::new(&rustc("--print=target-libdir")?).join("../bin/rust-objcopy"))
            .arg("--strip-debug")
            .args([&target_dir.join(TARGET).join("bpf/podlane-ebpf"), &copy])
            .status()
            .map_err(|error| format!("cannot run the toolchain's rust-objcopy: {error}"))?;
    if status.success() { Ok(copy) } else { Err("cannot copy the eBPF object".to_owned()) }
}

/// Every profile and every run of clippy would otherwise compile `core` again. The folder is this
/// script's for as long as the returned file is open.
fn shared_target_dir(out_dir: &Path) -> Result<(PathBuf, File), String> {
    // Cargo makes it `TARGET/PROFILE/build/PACKAGE/out`, but does not promise to.
    let builds = out_dir.ancestors().nth(2).filter(|folder| folder.ends_with("build"));
    let target = builds.and_then(|builds| builds.ancestors().nth(2));
    let folder = target.unwrap_or(out_dir).join("ebpf-objects");
    let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock")));
    let lock = lock.and_then(|file| file.lock().map(|()| file));
    Ok((folder, lock.map_err(|error| format!("cannot lock the eBPF build's folder: {error}"))?))
}

/// Where `cargo xtask setup` puts what this compiler lacks.
fn tools() -> Result<PathBuf, String> {
    let cache =
        variable("XDG_CACHE_HOME").or_else(|_| variable("HOME").map(|home| home + "/.cache"))?;
    let version = rustc("--version")?;
    let release = version.split(' ').nth(1).unwrap_or_default();
    Ok(Path::new(&cache).join(format!("podlane/tools/rust-{release}")))
}

fn linker(tools: &Path) -> Result<PathBuf, String> {
    env::split_paths(&variable("PATH")?)
        .chain([tools.join("bin")])
        .map(|folder| folder.join("bpf-linker"))
        .find(|linker| linker.is_file())
        .ok_or(format!(
            "bpf-linker is missing. {SET_UP}, or put one built for this rustc's LLVM on the PATH."
        ))
}

fn core_source(tools: &Path) -> Result<PathBuf, String> {
    [PathBuf::from(rustc("--print=sysroot")?), tools.join("src")]
        .into_iter()
        .map(|root| root.join("lib/rustlib/src/rust/library"))
        .find(|library| library.is_dir())
        .ok_or(format!(
            "The source of `core` is missing. {SET_UP}, or run `rustup component add rust-src`."
        ))
}

fn rustc(argument: &str) -> Result<String, String> {
    let output = Command::new(variable("RUSTC")?).arg(argument).output();
    let output = output.map_err(|error| format!("cannot run rustc: {error}"))?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}
