//! `podlane`: the node agent and the operator's commands.

fn main() -> std::process::ExitCode {
    podlane::cli::main()
}
