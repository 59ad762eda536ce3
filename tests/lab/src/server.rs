//! The threads that serve a lab: EC2, IMDS, the control socket and the clock.

use std::fs::{self, DirBuilder};
use std::io::{self, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::cloud::Cloud;
use crate::cluster::resource_controller::{self, Controller, WEBHOOK};
use crate::control::{self, Request};
use crate::ec2::Effect;
use crate::world::World;
use crate::{Api, EC2, IMDS, Netns, Spec, cgroup, http, identity};

const TICK: Duration = Duration::from_millis(50);

/// A running lab. Dropping it, or the end of this process, takes the lab down.
pub struct Server {
    shared: Arc<Shared>,
    listeners: Vec<OwnedFd>,
}

struct Shared {
    folder: PathBuf,
    world: Mutex<World>,
    /// Signalled after each control request.
    changed: Condvar,
}

impl Server {
    /// Makes the VPC and boots its nodes, without starting anything on them.
    pub fn start(name: &str, spec: Spec) -> Result<Self> {
        let folder = control::folder(name)?;
        ensure!(
            UnixStream::connect(control::socket(&folder)).is_err(),
            "a lab named {name} is already up"
        );
        remove_leftovers(&folder)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder.join("pods"))?;
        let control = UnixListener::bind(control::socket(&folder))?;
        let has_controller = spec.resource_controller;
        let world = World::new(&folder, spec).inspect_err(|_| drop(remove_leftovers(&folder)))?;
        let aws = world.machines["aws"].netns();
        let shared = Arc::new(Shared { folder, world: Mutex::new(world), changed: Condvar::new() });
        let mut server = Self { shared, listeners: vec![control.try_clone()?.into()] };
        server.accept(move || Ok(control.accept()?.0), Shared::control);
        for (address, handler) in [(EC2, Shared::ec2 as fn(&_, &_) -> _), (IMDS, Shared::imds)] {
            let listener = aws.enter(|| Ok(TcpListener::bind((address, 80))?))?;
            server.listeners.push(listener.try_clone()?.into());
            server.accept(move || Ok(listener.accept()?.0), handler);
        }
        if has_controller {
            server.run_resource_controller(aws)?;
        }
        let shared = Arc::clone(&server.shared);
        thread::spawn(move || {
            while shared.lock_and_synchronise().is_up() {
                thread::sleep(TICK);
            }
        });
        Ok(server)
    }

    fn run_resource_controller(&mut self, aws: Netns) -> Result<()> {
        let listener = aws.enter(|| Ok(TcpListener::bind(WEBHOOK)?))?;
        self.listeners.push(listener.try_clone()?.into());
        self.accept(move || Ok(listener.accept()?.0), Shared::webhook);
        let (shared, api, mut controller) =
            (Arc::clone(&self.shared), Api(aws), Controller::default());
        thread::spawn(move || {
            while shared.lock().is_up() {
                let in_cloud = |work: &mut dyn FnMut(&mut Cloud) -> Result<()>| {
                    let mut world = shared.lock();
                    ensure!(!world.cloud.is_controller_stalled, "the controller is stalled");
                    work(&mut world.cloud).map(|()| world.synchronise())
                };
                // It fails while the API server is not up, and then tries again.
                controller.round(&api, &in_cloud).ok();
                thread::sleep(10 * TICK);
            }
        });
        Ok(())
    }

    /// Gives each connection a thread, until the listener is shut down.
    fn accept<S: Send + 'static>(
        &self,
        next: impl Fn() -> io::Result<S> + Send + 'static,
        handler: fn(&Shared, &S) -> Result<()>,
    ) {
        let shared = Arc::clone(&self.shared);
        thread::spawn(move || {
            while let Ok(stream) = next() {
                let shared = Arc::clone(&shared);
                // An error here affects only this client, so it is ignored.
                thread::spawn(move || handler(&shared, &stream).ok());
            }
        });
    }

    /// Serves until somebody takes the lab down.
    pub fn wait(self) {
        drop(self.shared.changed.wait_while(self.shared.lock(), |world| world.is_up()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.shut_down(&mut self.shared.lock()).ok();
        self.shared.changed.notify_all();
        for listener in &self.listeners {
            rustix::net::shutdown(listener, rustix::net::Shutdown::Both).ok();
        }
    }
}

/// Removes a lab's folder and cgroups, which remain after its processes have ended.
pub fn remove_leftovers(folder: &Path) -> Result<()> {
    cgroup::remove_all(folder)?;
    if folder.exists() {
        fs::remove_dir_all(folder)
            .with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(())
}

fn client_address(stream: &TcpStream) -> Result<Ipv4Addr> {
    match stream.peer_addr()?.ip() {
        IpAddr::V4(address) => Ok(address),
        IpAddr::V6(address) => bail!("{address} is not in the VPC"),
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_and_synchronise(&self) -> MutexGuard<'_, World> {
        let mut world = self.lock();
        world.synchronise();
        world
    }

    fn shut_down(&self, world: &mut World) -> Result<()> {
        if !world.is_up() {
            return Ok(());
        }
        world.shut_down();
        remove_leftovers(&self.folder)
    }

    fn control(&self, mut stream: &UnixStream) -> Result<()> {
        let request = serde_json::from_reader(BufReader::new(stream))?;
        // The lock is held until the reply is out, because after `Down` this process may exit.
        let mut world = self.lock();
        let reply = self.handle_request(&mut world, request).map_err(|error| format!("{error:#}"));
        self.changed.notify_all();
        Ok(stream.write_all(&serde_json::to_vec(&reply)?)?)
    }

    fn handle_request(&self, world: &mut World, request: Request) -> Result<Value> {
        let reply = match request {
            Request::Down => return Ok(json!(self.shut_down(world)?)),
            Request::Spec => json!(world.spec),
            Request::Machines => json!(world.machines),
            Request::Status => json!(world.status()),
            Request::Calls => json!(world.ec2.calls),
            Request::Fault(fault) => json!(world.ec2.inject(&mut world.cloud, fault)?),
            Request::Launch(node) => json!(world.launch(node)?),
        };
        world.synchronise();
        match &world.fabric_error {
            Some(cause) => bail!("the lab's fabric has broken down: {cause}"),
            None => Ok(reply),
        }
    }

    fn webhook(&self, stream: &TcpStream) -> Result<()> {
        let api = Api(self.lock().machines["aws"].netns());
        let review = serde_json::from_slice(&http::Request::read(stream)?.body)?;
        let answer = resource_controller::review(&api, review)?.to_string();
        Ok(http::Response::new(200, "application/json", answer).send(stream)?)
    }

    fn imds(&self, stream: &TcpStream) -> Result<()> {
        let request = http::Request::read(stream)?;
        let (response, hops) = {
            let World { cloud, imds, .. } = &mut *self.lock();
            let instance =
                cloud.sender(client_address(stream)?).context("only instances have metadata")?;
            (imds.answer(cloud, instance, &request), instance.imds_hops)
        };
        if request.method == "PUT" {
            // With a hop limit of 1, a token cannot reach a pod.
            stream.set_ttl(hops.into())?;
        }
        Ok(response.send(stream)?)
    }

    fn ec2(&self, stream: &TcpStream) -> Result<()> {
        let request = http::Request::read(stream)?;
        if let Some(response) = identity::sts(&request) {
            return Ok(response.send(stream)?);
        }
        let from = client_address(stream)?;
        let mut world = self.lock_and_synchronise();
        let World { cloud, ec2, .. } = &mut *world;
        let (number, effect) = ec2.receive(cloud, from, &request);
        match effect {
            Some(Effect::Disconnect) => return Ok(()),
            Some(Effect::Stall) => world = self.wait_for_clear(world),
            Some(Effect::Delay(delay)) => {
                drop(world);
                thread::sleep(delay);
                world = self.lock_and_synchronise();
            }
            _ => {}
        }
        let World { cloud, ec2, .. } = &mut *world;
        let response = ec2.answer(cloud, number, &request, effect.as_ref());
        world.synchronise();
        match effect {
            Some(Effect::LoseReply) => return Ok(()),
            Some(Effect::StallReply) => drop(self.wait_for_clear(world)),
            _ => drop(world),
        }
        Ok(response.send(stream)?)
    }

    /// Waits, without the lock, until the faults are cleared.
    fn wait_for_clear<'a>(&self, mut world: MutexGuard<'a, World>) -> MutexGuard<'a, World> {
        let clearings = world.ec2.clearings;
        world.stalled_calls += 1;
        let held = |world: &mut World| world.is_up() && world.ec2.clearings == clearings;
        world = self.changed.wait_while(world, held).unwrap_or_else(PoisonError::into_inner);
        world.stalled_calls -= 1;
        world
    }
}
