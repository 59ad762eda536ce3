//! doctor finds nothing on a healthy node that is busy.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use podlane_tests::{Calls, Fault, Result, Spec, TestLab, doctor_checks, ensure};
use serde_json::Value;

#[test]
fn there_is_no_false_finding_in_200_runs_under_churn_and_throttling() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("cooldownSeconds: 0"))?;
    let is_done = AtomicBool::new(false);
    let churn = |name: &str| {
        while !is_done.load(Relaxed) {
            lab.add_pod("node1", name)?;
            lab.fault(Fault::Throttle(Calls::to("Describe*").skip(3).times(2)))?;
            lab.del_pod(name)?;
        }
        anyhow::Ok(())
    };
    let examine = |_| {
        (0..20).try_for_each(|_| {
            let checks = doctor_checks(&lab, "")?;
            // The agent's own warning that EC2 is throttling it is true.
            let is_false = |check: &&Value| {
                check["status"] != "ok"
                    && !(check["status"] == "warn" && check.to_string().contains("is throttling"))
            };
            let found: Vec<_> = checks.as_array().into_iter().flatten().filter(is_false).collect();
            ensure!(found.is_empty(), "{found:?}");
            Ok(())
        })
    };
    thread::scope(|scope| {
        let churners = ["a", "b"].map(|name| scope.spawn(move || churn(name)));
        let outcome =
            podlane_tests::in_parallel(0..10, examine).into_iter().collect::<Result<()>>();
        is_done.store(true, Relaxed);
        churners
            .into_iter()
            .try_for_each(|it| it.join().expect("churn does not panic"))
            .and(outcome)
    })
}
