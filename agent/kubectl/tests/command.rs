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

#[test]
fn commands_options_and_values_are_completed_as_kubectl_expects() {
    for (line, expected) in [
        ("c", "connectivity\ncompletion\n:4\n"),
        ("migrate --ba", "--back\n--batch-size\n:4\n"),
        ("status -o ", "text\njson\n:4\n"),
        ("doctor --kubeconfig ", ":0\n"),
    ] {
        let mut plugin = Command::new(env!("CARGO_BIN_EXE_kubectl-podlane"));
        let output = plugin.args(["complete", "--"]).args(line.split(' ')).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{line}");
    }
}
