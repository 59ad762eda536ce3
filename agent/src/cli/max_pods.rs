//! `podlane max-pods`: how many pods fit on an instance type.

use std::io::{self, Write};

use crate::max_pods::{Figure, Inputs, figure};

/// Work out how many pods fit on an instance type
///
/// The limits come from this node, from EC2 with --instance-type, or from --enis and
/// --ips-per-eni. With no other option the result is AWS's standard figure.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// Show the arithmetic
    #[arg(long)]
    explain: bool,
    /// What to print
    #[arg(long, short, value_enum, default_value_t = Format::Number)]
    output: Format,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Number,
    Json,
    /// A kubelet configuration drop-in
    Kubelet,
    /// A node configuration for Amazon Linux 2023
    Nodeadm,
    /// Part of a Karpenter node class
    Karpenter,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let figure = figure(&args.inputs).await?;
    for warning in &figure.warnings {
        eprintln!("warning: {warning}");
    }
    Ok(io::stdout().write_all(render(&figure, &args)?.as_bytes())?)
}

fn render(figure: &Figure, args: &Args) -> anyhow::Result<String> {
    let Figure { max_pods, reserved_enis, .. } = figure;
    let mut lines: Vec<String> = match args.output {
        Format::Json => return Ok(serde_json::to_string_pretty(figure)? + "\n"),
        _ if !args.explain => Vec::new(),
        Format::Number => figure.steps.clone(),
        _ => figure.steps.iter().map(|step| format!("# {step}")).collect(),
    };
    if args.output == Format::Karpenter && *reserved_enis > 0 {
        lines.push(format!("# Set RESERVED_ENIS={reserved_enis} on Karpenter's controller."));
    }
    lines.push(match args.output {
        Format::Number | Format::Json if args.explain => format!("max pods: {max_pods}"),
        Format::Number | Format::Json => max_pods.to_string(),
        Format::Kubelet => format!(
            "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n\
             maxPods: {max_pods}"
        ),
        Format::Nodeadm => format!(
            "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet:\n    config:\n      \
             maxPods: {max_pods}"
        ),
        Format::Karpenter => format!("spec:\n  kubelet:\n    maxPods: {max_pods}"),
    });
    Ok(lines.join("\n") + "\n")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }

    /// What the command prints for an m5.xlarge, given offline.
    async fn print(options: &[&str]) -> anyhow::Result<String> {
        let limits = ["max-pods", "--enis=4", "--ips-per-eni=15"];
        let Line { args } = Line::try_parse_from(limits.iter().chain(options))?;
        render(&figure(&args.inputs).await?, &args)
    }

    #[tokio::test]
    async fn each_option_changes_the_figure_as_the_formula_says() {
        for (options, expected) in [
            (&[][..], 58),
            (&["--host-network-pods=5"], 61),
            (&["--custom-networking"], 44),
            (&["--max-enis=2"], 30),
            (&["--max-enis=9"], 58),
            (&["--reserved-enis=1", "--custom-networking"], 30),
            (&["--prefix-delegation", "--vcpus=30"], 110),
            (&["--prefix-delegation", "--vcpus=31"], 250),
            (&["--prefix-delegation", "--uncapped"], 898),
            (&["--expression=default_enis * (ips_per_eni - 1)"], 56),
            (&["--expression=min(max_pods, vcpus * 10)", "--vcpus=4"], 40),
        ] {
            assert_eq!(print(options).await.unwrap(), format!("{expected}\n"), "{options:?}");
        }
    }

    #[tokio::test]
    async fn a_figure_that_cannot_be_had_is_an_error_and_never_a_fallback() {
        for (option, cause) in [
            ("--expression=max_pods +", "at character 11"),
            ("--expression=2 * enis", "at character 5"),
            ("--expression=max_pods - 58", "positive"),
            ("--expression=max_pods / 0", "zero"),
            ("--expression=vcpus * 10", "pass --vcpus"),
            ("--reserved-enis=4", "no address"),
        ] {
            let message = print(&[option]).await.unwrap_err().to_string();
            assert!(message.contains(cause), "{option}: {message}");
        }
    }

    #[tokio::test]
    async fn what_is_to_be_pasted_is_yaml_with_the_figure_in_its_place() {
        for (format, place) in [
            ("json", "/max_pods"),
            ("kubelet", "/maxPods"),
            ("nodeadm", "/spec/kubelet/config/maxPods"),
            ("karpenter", "/spec/kubelet/maxPods"),
        ] {
            let text = print(&["--custom-networking", "--explain", "-o", format]).await.unwrap();
            let document: serde_json::Value = serde_saphyr::from_str(&text).unwrap();
            assert_eq!(document.pointer(place), Some(&44.into()), "{text}");
            assert!(text.contains("3 * (15 - 1) = 42"), "{text}");
            assert_eq!(text.contains("RESERVED_ENIS=1"), format == "karpenter");
        }
    }

    #[tokio::test]
    async fn a_profile_is_chosen_by_instance_type_or_by_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let profiles = "profiles:
          - {name: small, match: {instanceTypes: [m5.*]}, maxPods: 12}
          - {name: one-eni, match: {labels: {a: b}}, pool: {maxEnis: 1}, maxPods: 99}";
        std::fs::write(&file, profiles).unwrap();
        let config = format!("--config={}", file.path().display());
        assert_eq!(print(&[&config]).await.unwrap(), "58\n");
        assert_eq!(print(&[&config, "--instance-type=M5.xlarge"]).await.unwrap(), "12\n");
        assert_eq!(print(&[&config, "--profile=one-eni"]).await.unwrap(), "16\n");
    }
}
