//! The plugin's binary, as kubectl starts it. The suite `operations` tests what the command does.

use std::process::Command;

#[test]
fn a_missing_kubeconfig_is_named() {
    let output = Command::new(env!("CARGO_BIN_EXE_kubectl-podlane"))
        .args(["migrate", "--dry-run", "--kubeconfig", "no-such-file"])
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("no-such-file"), "{said}");
}
