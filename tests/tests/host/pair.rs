//! A podlane node and a node with aws-node's rules, side by side.

use std::thread::sleep;
use std::time::Duration;

use podlane_tests::{
    Baseline, Context, Echo, Families, Family, Protocol, Result, Spec, TestLab, ensure, forwarded,
    in_parallel, wait_for,
};

use crate::site::{LIMIT, PORT, Site};

/// A change takes effect within 5 s. This allows for a busy machine, and is well short of the
/// agent's routine pass, which would mend what it had not noticed.
pub const NOTICE: Duration = Duration::from_secs(25);

/// A path as [`Site::outcome`] takes it, and how connections on it end.
pub type Expectation = (&'static str, &'static str);

const UNCHANGED: [Expectation; 6] = [
    ("client > server", "server saw client"),
    ("client > neighbour", "neighbour saw client"),
    ("client > internet", "internet saw node"),
    ("client > peer", "peer saw node"),
    ("peer > server", "server saw peer"),
    ("peer > node:8080", "server saw peer"),
];

pub struct Pair {
    pub ours: Site,
    pub theirs: Site,
    _echoes: Vec<Echo>,
    pub lab: TestLab,
}

impl Pair {
    pub fn up(settings: &str) -> Result<Self> {
        let pair = Self::start(Spec::workers(3).settings(settings), Family::V4)?;
        pair.expect(&[])?;
        Ok(pair)
    }

    /// Each node also has the pod `second`.
    pub fn with_second_enis(family: Family) -> Result<Self> {
        // An ENI of this type has room for three pods.
        let spec = Spec::workers(3).instance_type("t3.small");
        let mut pair =
            Self::start(spec.ip_family(family.pick(Families::Ipv4, Families::Ipv6)), family)?;
        let (lab, baseline) = (&pair.lab, Baseline::on(family, &pair.lab, "node2"));
        lab.add_pod("node1", "filler")?;
        pair.ours.add_second(lab, |spec| lab.add_pod("node1", spec))?;
        pair.theirs.add_second(lab, |spec| match family {
            Family::V4 => baseline.add_pod_on_second_eni(spec),
            Family::V6 => baseline.add_pod(spec),
        })?;
        Ok(pair)
    }

    fn start(spec: Spec, family: Family) -> Result<Self> {
        let lab = TestLab::up(spec.no_agent())?;
        lab.agent("node1")?.start()?;
        let baseline = Baseline::install_in(family, &lab, "node2")?;
        let serve = |(name, target)| {
            Echo::named(name, &lab.netns(target)?, (lab.ip_in(family, target)?, PORT))
        };
        let echoes =
            [("neighbour", "node3"), ("peer", "peer"), ("internet", "internet")].map(serve);
        let ours = Site::new(&lab, ("node1", family), |spec| lab.add_pod("node1", spec))?;
        let theirs = Site::new(&lab, ("node2", family), |spec| baseline.add_pod(spec))?;
        Ok(Self { ours, theirs, _echoes: echoes.into_iter().collect::<Result<_>>()?, lab })
    }

    /// Waits until the agent has noticed a rule, and has moved the open connections to the stack.
    pub fn await_stack(&self) -> Result<()> {
        self.await_fast_path_flag(false)
    }

    pub fn await_fast_path_flag(&self, is_on: bool) -> Result<()> {
        wait_for("the agent to notice the rules", NOTICE, || {
            let (_, page) = self.lab.agent("node1")?.get(9712, "/metrics")?;
            ensure!(page.contains(&format!("podlane_fast_path {}", u8::from(is_on))), "it has not");
            Ok(())
        })
    }

    pub fn sites(&self) -> [&Site; 2] {
        [&self.theirs, &self.ours]
    }

    /// Runs a script on both nodes.
    pub fn sh(&self, script: &str) -> Result<()> {
        println!("{script}");
        self.sites().into_iter().try_for_each(|site| site.sh(&self.lab, script).map(drop))
    }

    /// Waits until connections end like this on both nodes, and on the usual paths as usual.
    pub fn expect(&self, changed: &[Expectation]) -> Result<()> {
        let all = with_unchanged(changed);
        in_parallel(self.sites(), |site| await_outcomes(site, &all)).into_iter().collect()
    }

    /// Applies a set-up, checks the outcomes, and checks that undoing it brings the fast path back.
    pub fn compare(&self, apply: &str, changed: &[Expectation], undo: &str) -> Result<()> {
        self.sh(apply)?;
        self.expect(changed).with_context(|| format!("after `{apply}`"))?;
        self.sh(undo)?;
        self.expect_fast_path().with_context(|| format!("after `{undo}`"))
    }

    /// Waits until no packet on the usual paths crosses the podlane node's stack.
    pub fn expect_fast_path(&self) -> Result<()> {
        wait_for("the fast path", NOTICE, || {
            let before = forwarded(self.ours.netns("node"))?;
            check_within(LIMIT, &self.ours, &UNCHANGED.each_ref())?;
            let packets = forwarded(self.ours.netns("node"))? - before;
            let status = self.lab.podlane("node1", &["status"])?;
            ensure!(packets == 0, "the stack forwarded {packets} packets: {}", status["warnings"]);
            Ok(())
        })
    }
}

/// Adds the usual paths that `changed` does not name.
pub fn with_unchanged(changed: &[Expectation]) -> Vec<&Expectation> {
    with_rest(changed, &UNCHANGED)
}

/// Adds those paths of `usual` that `changed` does not name.
pub fn with_rest<'a>(changed: &'a [Expectation], usual: &'a [Expectation]) -> Vec<&'a Expectation> {
    let is_unchanged = |usual: &&Expectation| changed.iter().all(|other| other.0 != usual.0);
    changed.iter().chain(usual.iter().filter(is_unchanged)).collect()
}

/// Waits until connections end as expected. The next ones must then end so too.
pub fn await_outcomes(site: &Site, expectations: &[&Expectation]) -> Result<()> {
    // The kernel tells a sender of one refused route a second, whatever the namespace's settings.
    let refusals = expectations.iter().filter(|(_, outcome)| *outcome == "unreachable").count();
    let pause = || sleep(Duration::from_secs(3 * refusals as u64));
    wait_for(&format!("the outcomes on {}", site.node), NOTICE, || {
        check_within(LIMIT, site, expectations).inspect_err(|_| pause())
    })?;
    pause();
    check(site, expectations).with_context(|| format!("after {} had settled", site.node))
}

/// Tries each connection once.
pub fn check(site: &Site, expectations: &[&Expectation]) -> Result<()> {
    check_within(NOTICE, site, expectations)
}

/// `limit` is the time for those that should be answered.
fn check_within(limit: Duration, site: &Site, expectations: &[&Expectation]) -> Result<()> {
    let cases =
        expectations.iter().flat_map(|case| Protocol::BOTH.map(|protocol| (case, protocol)));
    let mismatches = in_parallel(cases, |(&&(path, expected), protocol)| {
        let limit = if expected == "dropped" { LIMIT } else { limit };
        let found = site.outcome_within(limit, path, protocol);
        (found != expected).then(|| format!("{protocol:?}, {path}: {found:?} and not {expected:?}"))
    });
    let mismatches: Vec<_> = mismatches.into_iter().flatten().collect();
    ensure!(mismatches.is_empty(), mismatches.join("\n"));
    Ok(())
}
