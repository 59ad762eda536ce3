//! A handle on a running lab.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use crate::control::{self, Request};
use crate::machine::Machine;
use crate::{Agent, Call, Fault, Netns, NodeSpec, Run, Service, Spec, Status, server};

/// A handle on a running lab, which any thread may use. A *target* is the name of a node, a pod,
/// `internet` or `peer`.
#[derive(Clone)]
pub struct Lab {
    folder: PathBuf,
}

impl Lab {
    /// Fails unless a lab of this name is up.
    pub fn open(name: &str) -> Result<Self> {
        let lab = Self { folder: control::folder(name)? };
        lab.spec()?;
        Ok(lab)
    }

    /// The labs that are up, or that have crashed.
    pub fn names() -> Vec<String> {
        let folders = std::fs::read_dir(control::ROOT).into_iter().flatten().flatten();
        folders.filter_map(|folder| folder.file_name().into_string().ok()).collect()
    }

    /// Removes a lab, or what a crash left of it. It succeeds if there is no such lab.
    pub fn down(name: &str) -> Result<()> {
        let folder = control::folder(name)?;
        if UnixStream::connect(control::socket(&folder)).is_ok() {
            control::ask(&folder, &Request::Down)
        } else {
            server::remove_leftovers(&folder)
        }
    }

    /// Starts what the spec asks for on the bare nodes, and waits until they are ready for pods.
    pub fn provision(&self) -> Result<()> {
        let spec = self.spec()?;
        self.await_ipv6_routes()?;
        if spec.kubernetes.is_some() {
            self.cluster()?.start(&spec)
        } else {
            self.provision_nodes(&spec, &spec.nodes)
        }
    }

    /// Waits until each node with an IPv6 address has heard its router.
    fn await_ipv6_routes(&self) -> Result<()> {
        for node in self.status()?.nodes.iter().filter(|node| node.ipv6.is_some()) {
            crate::wait_for("a router advertisement", std::time::Duration::from_mins(1), || {
                self.sh(&node.name, "ip -6 route show default proto ra | grep via")
            })?;
        }
        Ok(())
    }

    fn provision_nodes(&self, spec: &Spec, nodes: &[NodeSpec]) -> Result<()> {
        let agents = nodes.iter().map(|node| self.agent(&node.name)).collect::<Result<Vec<_>>>()?;
        for agent in &agents {
            agent.set_settings(&spec.settings)?;
            agent.set_env(spec.env.iter().map(|(key, value)| (key.as_str(), value.as_str())))?;
        }
        if spec.agents {
            agents.iter().try_for_each(Agent::spawn)?;
            agents.iter().try_for_each(Agent::wait_until_ready)?;
        }
        Ok(())
    }

    /// Launches one more node, set up like the others.
    pub fn add_node(&self, node: NodeSpec) -> Result<()> {
        self.ask::<()>(&Request::Launch(node.clone()))?;
        self.await_ipv6_routes()?;
        let spec = self.spec()?;
        if spec.kubernetes.is_some() {
            self.cluster()?.add(&spec, &node)
        } else {
            self.provision_nodes(&spec, &[node])
        }
    }

    /// Returns the folder of the lab's logs. It has the same path on every node, and is removed
    /// with the lab.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        control::ask(&self.folder, request)
    }

    pub fn spec(&self) -> Result<Spec> {
        self.ask(&Request::Spec)
    }

    pub fn status(&self) -> Result<Status> {
        Ok(Status { pods: self.pods()?, ..self.ask(&Request::Status)? })
    }

    /// Every request that EC2 has received, oldest first.
    pub fn calls(&self) -> Result<Vec<Call>> {
        self.ask(&Request::Calls)
    }

    /// Applies a fault. Returns the id of the ENI or subnet that it made, if it made one.
    pub fn fault(&self, fault: Fault) -> Result<Option<String>> {
        self.ask(&Request::Fault(fault))
    }

    pub(crate) fn machines(&self) -> Result<BTreeMap<String, Machine>> {
        self.ask(&Request::Machines)
    }

    pub(crate) fn machine(&self, name: &str) -> Result<Machine> {
        self.machines()?.get(name).copied().with_context(|| format!("no node is named {name}"))
    }

    /// Where a node's file is, seen from outside.
    pub fn path(&self, node: &str, inside: &str) -> Result<PathBuf> {
        Ok(self.machine(node)?.path(inside))
    }

    pub fn netns(&self, target: &str) -> Result<Netns> {
        self.machine(target).map(Machine::netns).or_else(|_| Ok(self.pod(target)?.netns))
    }

    /// A command that runs in a target. It ends with the lab at the latest.
    pub fn command(&self, target: &str, program: impl AsRef<OsStr>) -> Result<Command> {
        if let Ok(machine) = self.machine(target) {
            return Ok(machine.command(program));
        }
        let pod = self.pod(target)?;
        let mut command = self.machine(&pod.node)?.command("ip");
        command.args(["netns", "exec"]).args(pod.netns.path().file_name()).arg(program);
        Ok(command)
    }

    /// Runs a shell script in a target, and returns what it printed.
    pub fn sh(&self, target: &str, script: &str) -> Result<String> {
        self.command(target, "sh")?.args(["-ec", script]).run()
    }

    /// A program on a node, running or not.
    pub fn service(&self, node: &str, name: &str) -> Result<Service> {
        Ok(Service {
            machine: self.machine(node)?,
            stem: self.folder.join(format!("{node}.{name}")),
        })
    }

    pub fn agent(&self, node: &str) -> Result<Agent> {
        self.service(node, "agent").map(Agent)
    }
}
