//! Checks that share one cluster.

use std::time::Instant;

use anyhow::{Result, ensure};

pub type Check<T> = (&'static str, fn(&T) -> Result<()>);

/// A slice of [`Check`]s, each named after its function.
#[macro_export]
macro_rules! checks {
    ($($check:path),* $(,)?) => { &[$((stringify!($check), $check as fn(&_) -> _)),*] };
}

/// Runs every check, even after one has failed, and prints how each has ended.
pub fn run_checks<T>(shared: &T, title: &str, checks: &[Check<T>]) -> Result<()> {
    let mut failed = Vec::new();
    for (name, check) in checks {
        let start = Instant::now();
        let outcome = check(shared).inspect_err(|error| failed.push(format!("{name}: {error:#}")));
        let outcome = outcome.map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".into());
        eprintln!("{title}: {name}, {:.0?}: {outcome}", start.elapsed());
    }
    ensure!(failed.is_empty(), "{title}: these failed:\n{}", failed.join("\n"));
    Ok(())
}
