//! The plugin's calls, the agent's restarts, and its footprint, from 70 pods to 700.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use podlane_lab::{BUSYBOX, Lab, Run, tools, wait_for};
use podlane_tests::Pins;
use serde_json::json;

use super::arena::{Arena, LARGE_NODE};
use super::report::Target::{AtMost, Gain};
use super::report::{PLUGINS, PODLANE, Report, Samples};

/// Who is called, and on which node.
const CONTENDERS: [(&str, &str); 2] = [(PODLANE, LARGE_NODE), (PLUGINS, "nftables2")];
/// Long enough to take in each of the agent's routine chores.
const IDLE: Duration = Duration::from_mins(1);

/// Its folder under `/proc`.
pub struct Process(PathBuf);

impl Process {
    pub fn agent(lab: &Lab, node: &str) -> Result<Self> {
        let pid = lab.agent(node)?.pid().context("the agent is not running")?;
        lab.path(node, &format!("/proc/{pid}")).map(Self)
    }

    /// A line of `status`, such as `VmRSS`.
    pub fn mib(&self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(self.0.join("status"))?;
        let kib = status.lines().find_map(|line| {
            line.strip_prefix(name)?.trim_start_matches([':', '\t', ' ']).strip_suffix(" kB")
        });
        Ok(kib.with_context(|| format!("no {name}"))?.parse::<f64>()? / 1024.0)
    }

    fn binary_megabytes(&self) -> Result<f64> {
        Ok(f64::from(u32::try_from(fs::metadata(self.0.join("exe"))?.len())?) / 1e6)
    }

    /// The scheduler's count of nanoseconds, for each thread that is alive.
    pub fn cpu_times(&self) -> Result<CpuTimes> {
        let count = |thread: fs::DirEntry| {
            let counts = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            Some((thread.file_name(), counts.split(' ').next()?.parse().ok()?))
        };
        Ok(fs::read_dir(self.0.join("task"))?.flatten().filter_map(count).collect())
    }

    /// A thread that has ended meanwhile had long been idle, and counts for nothing.
    pub fn cpu_seconds_since(&self, earlier: &CpuTimes) -> Result<f64> {
        let spent = |(thread, now): (OsString, f64)| now - earlier.get(&thread).unwrap_or(&0.0);
        Ok(self.cpu_times()?.into_iter().map(spent).sum::<f64>() / 1e9)
    }
}

type CpuTimes = BTreeMap<OsString, f64>;

pub struct Lifecycle<'a> {
    lab: &'a Lab,
    /// The time of an ADD and of a restart, and the memory, with 70 pods.
    small: [f64; 3],
    idle_since: (Instant, CpuTimes),
}

impl<'a> Lifecycle<'a> {
    /// Leaves the node idle with 110 pods.
    pub fn begin(arena: &'a Arena, report: &mut Report) -> Result<Self> {
        let mut this = Self {
            lab: &arena.lab,
            small: [0.0; 3],
            idle_since: (Instant::now(), CpuTimes::new()),
        };
        for ((_, node), count) in CONTENDERS.into_iter().zip([701, 170]) {
            this.lab
                .sh(node, &format!("seq -f 'netns add sandbox%g' 0 {} | ip -batch -", count - 1))?;
        }
        wait_for("the pool to fill", Duration::from_mins(3), || {
            ensure!(
                this.lab
                    .status()?
                    .node(LARGE_NODE)
                    .enis
                    .iter()
                    .map(|eni| eni.addresses.len())
                    .sum::<usize>()
                    >= 730
            );
            Ok(())
        })?;
        this.bind_pods(0..70)?;
        let tens = |numbers: Range<u32>| numbers.step_by(10).map(|first| first..first + 10);
        let add = report.add(
            "ADD, up to 70 pods",
            "ms",
            this.compare("apart", "ADD", tens(0..70))?,
            &[AtMost(4.0)],
        );
        report.add("DEL", "ms", this.compare("apart", "DEL", tens(40..70))?, &[Gain(1.0)]);
        this.compare("together", "ADD", tens(40..70))?;
        let memory =
            report.add_own("Agent's resident memory, 70 pods", "MiB", this.memory()?, None);
        let restart =
            report.add_own("Restart until an ADD is served, 70 pods", "ms", this.restarts()?, None);
        this.small = [add, restart, memory];

        this.bind_pods(70..170)?;
        let mut bursts = Samples::new();
        for contender in CONTENDERS.repeat(3) {
            bursts.entry(contender.0).or_default().extend(call_plugin(
                this.lab,
                contender,
                "together",
                "ADD",
                70..170,
            )?);
            call_plugin(this.lab, contender, "together", "DEL", 70..170)?;
        }
        report.add("100 ADDs at once", "ms", bursts, &[Gain(5.0)]);
        this.delete_pods(110..170)?;

        call_plugin(this.lab, CONTENDERS[0], "apart", "ADD", 70..110)?;
        let resident =
            report.add_own("Agent's resident memory, 110 pods", "MiB", this.memory()?, None);
        let maps = super::programs::memory(&Pins::of(this.lab, LARGE_NODE)?)?;
        report.add_own("The same with the maps", "MiB", vec![resident + maps], Some(36.0));
        let own = Process::agent(this.lab, LARGE_NODE)?.mib("RssAnon")?;
        report.add_own("The part of it that is not the binary's own pages", "MiB", vec![own], None);
        let size = Process::agent(this.lab, LARGE_NODE)?.binary_megabytes()?;
        report.add_own("Agent's binary", "MB", vec![size], Some(30.0));
        report.add_own(
            "Restart until an ADD is served, 110 pods",
            "ms",
            this.restarts()?,
            Some(1000.0),
        );
        // The restart and the last DEL have their aftermath.
        std::thread::sleep(Duration::from_secs(3));
        this.idle_since = (Instant::now(), Process::agent(this.lab, LARGE_NODE)?.cpu_times()?);
        Ok(this)
    }

    pub fn finish(self, report: &mut Report) -> Result<()> {
        let (since, before) = &self.idle_since;
        std::thread::sleep(IDLE.saturating_sub(since.elapsed()));
        let share = Process::agent(self.lab, LARGE_NODE)?.cpu_seconds_since(before)?
            / since.elapsed().as_secs_f64();
        report.add_own(
            "Agent's idle CPU, 110 pods",
            "% of a core",
            vec![100.0 * share],
            Some(0.09),
        );

        let [add, restart, memory] = self.small.map(|figure| Some(10.0 * figure));
        self.bind_pods(110..700)?;
        let adds = call_plugin(self.lab, CONTENDERS[0], "apart", "ADD", 110..700)?;
        report.add_own("ADD, 630 to 700 pods", "ms", adds[adds.len() - 70..].into(), add);
        report.add_own("Agent's resident memory, 700 pods", "MiB", self.memory()?, memory);
        report.add_own("Restart until an ADD is served, 700 pods", "ms", self.restarts()?, restart);
        Ok(())
    }

    /// Puts the sandboxes' pods in the API, as the scheduler would. No kubelet runs, so only the
    /// benchmark starts them.
    fn bind_pods(&self, numbers: Range<u32>) -> Result<()> {
        let api = self.lab.cluster()?.api()?;
        let spec =
            json!({"nodeName": LARGE_NODE, "containers": [{"name": "main", "image": BUSYBOX}]});
        for number in numbers {
            api.create_pod(
                "default",
                &json!({"metadata": {"name": format!("pod{number}")}, "spec": spec}),
            )?;
        }
        Ok(())
    }

    fn delete_pods(&self, numbers: Range<u32>) -> Result<()> {
        let api = self.lab.cluster()?.api()?;
        for number in numbers {
            let path = format!("/api/v1/namespaces/default/pods/pod{number}");
            api.call("DELETE", &path, &json!({"gracePeriodSeconds": 0}))?;
        }
        Ok(())
    }

    fn compare(
        &self,
        manner: &str,
        verb: &str,
        batches: impl Iterator<Item = Range<u32>>,
    ) -> Result<Samples> {
        let mut samples = Samples::new();
        for batch in batches {
            for contender in CONTENDERS {
                samples.entry(contender.0).or_default().extend(call_plugin(
                    self.lab,
                    contender,
                    manner,
                    verb,
                    batch.clone(),
                )?);
            }
        }
        Ok(samples)
    }

    /// Once the agent has done what follows the last ADD.
    fn memory(&self) -> Result<Vec<f64>> {
        std::thread::sleep(Duration::from_secs(1));
        Ok(vec![Process::agent(self.lab, LARGE_NODE)?.mib("VmRSS")?])
    }

    fn restarts(&self) -> Result<Vec<f64>> {
        let agent = self.lab.agent(LARGE_NODE)?;
        let restart = |_| {
            agent.stop()?;
            let start = Instant::now();
            agent.spawn()?;
            call_plugin(self.lab, CONTENDERS[0], "apart", "ADD", 700..701)?;
            let taken = start.elapsed().as_secs_f64() * 1000.0;
            call_plugin(self.lab, CONTENDERS[0], "apart", "DEL", 700..701).map(|_| taken)
        };
        (0..3).map(restart).collect()
    }
}

/// In milliseconds.
pub fn call_plugin(
    lab: &Lab,
    (name, node): (&str, &str),
    manner: &str,
    verb: &str,
    sandboxes: Range<u32>,
) -> Result<Vec<f64>> {
    let mut script = lab.command(node, "bash")?;
    script.args(["-c", include_str!("cni.sh"), "cni", name, manner, verb]);
    script
        .args([sandboxes.start, sandboxes.end - 1].map(|number| number.to_string()))
        .arg(tools::cni_plugin(""));
    script.run()?.lines().map(|line| Ok(line.parse::<f64>()? / 1000.0)).collect()
}
