//! The rows for what `podlane observe` costs.

use std::thread;

use anyhow::{Context, Result};
use podlane_lab::{Lab, Run};

use super::probe::Path;
use super::report::Target::AboveBaseline;
use super::report::{PODLANE, Report, UNOBSERVED};
use super::traffic::{CPU, ROUNDS, interleaved};

/// Prints how many connections the observer has seen open, and then its user and system seconds.
const OBSERVER: &str = r#"TIMEFORMAT='%U %S'
{ time podlane observe --output json --seconds 15 >/run/observed; } 2>/run/observer-time
echo $(grep -c '"opened"' /run/observed) $(cat /run/observer-time); rm /run/observed"#;

/// The two paths are alike, and the first is on the node that is observed.
pub fn measure(
    lab: &Lab,
    (node, observed): (&str, Path),
    unobserved: Path,
    report: &mut Report,
) -> Result<()> {
    let contenders = vec![(PODLANE, observed), (UNOBSERVED, unobserved)];
    let (samples, printed) = thread::scope(|scope| {
        let running = scope.spawn(|| lab.command(node, "bash")?.args(["-c", OBSERVER]).run());
        thread::sleep(std::time::Duration::from_secs(1));
        (
            interleaved(2 * ROUNDS, &contenders, Path::connection),
            running.join().expect("it does not panic"),
        )
    });
    report.add("Connection, same node, while observed", CPU, samples?, &[AboveBaseline(5.0)]);
    let figures = printed?.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let &[connections, user, system] = figures.first_chunk().context("the observer has failed")?;
    let each = (user + system) * 1e6 / connections;
    report.add_own(
        "The observer's own time, for each connection that it prints",
        CPU,
        vec![each],
        None,
    );
    Ok(())
}
