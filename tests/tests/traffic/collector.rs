//! The connection log's way into an OpenTelemetry collector, which is Rotel.

use std::fs;

use podlane_tests::*;

#[test]
fn a_collector_gets_the_records_and_standard_output_those_that_it_cannot_take() -> Result<()> {
    let lab = TestLab::up(
        Spec::workers(1)
            .settings("connectionLog: {records: all, otlpEndpoint: 'http://localhost:4318'}"),
    )?;
    let (pod, _server) = (lab.add_pod("node1", "web")?, Echo::start(&lab.netns("peer")?, 80)?);
    let await_record = |log: &Service, words: &[&str]| {
        eventually("the record", || {
            Connection::once(&pod.netns, Protocol::Tcp, (PEER, 80))?;
            let log = log.log();
            ensure!(words.iter().all(|word| log.contains(word)), "{words:?} are not all in\n{log}");
            Ok(())
        })
    };
    await_record(
        &lab.service("node1", "agent")?,
        &[r#""outcome":"answered""#, "the collector takes no records"],
    )?;

    let package = std::process::Command::new(tools::python("python"))
        .args(["-c", "import rotel; print(rotel.__path__[0])"])
        .run()?;
    // A node does not see the tools' folder.
    let program = lab.folder().join("rotel");
    fs::copy(format!("{}/rotel-agent", package.trim()), &program)?;
    let collector = lab.service("node1", "collector")?;
    let flags = "start --exporter blackhole --debug-log logs --debug-log-verbosity detailed --otlp-http-endpoint 127.0.0.1:4318";
    collector.launcher(program)?.args(flags.split(' ')).run()?;
    await_record(
        &collector,
        &[
            "service.name",
            "source.workload",
            "default/web",
            "destination.port",
            "answered",
            "received_bytes",
        ],
    )
}
