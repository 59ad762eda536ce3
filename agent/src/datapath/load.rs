//! Loads the embedded programs, and pins them with their maps.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf,
    maps::{Map, MapInfo},
    programs::SchedClassifier,
    util::nr_cpus,
};
use podlane_abi::{BATCH_LENGTH, CalledProgram, Hook, IpFamily};

use super::{
    FlowTable, admissions,
    maps::{self, Contents, MapSpec, Scope},
    migration,
    objects::{self, check_kernel, program_name},
    pins::mount_bpffs,
    policy,
};
use crate::settings::{ServiceMode, Settings};

/// The maps without which no rule is enforced. IPv6's are new only where no pod has that family yet.
const POLICY_MAPS: [MapSpec; 4] = [maps::POLICY, maps::POLICY_RULES, maps::SUBJECTS, maps::PEERS];

pub struct Programs {
    pub attached: BTreeMap<Hook, SchedClassifier>,
    /// By their place in `TAIL_CALLS`. A node without IPv6 has no pipeline for it, and the programs of a
    /// previous release may call none.
    pub called: BTreeMap<u32, SchedClassifier>,
}

pub struct Loaded {
    pub programs: Programs,
    /// Holds the buffer of the programs' log.
    pub object: Ebpf,
    /// Why this release's programs did not load, if these are the previous one's.
    pub failure: Option<anyhow::Error>,
}

/// A family's instance of a map. That of a shared map counts as IPv4's.
type Instance = (MapSpec, IpFamily);

fn pinned_instances(families: &[IpFamily]) -> impl Iterator<Item = Instance> {
    let all = families.iter().flat_map(|&family| maps::ALL.iter().map(move |&map| (map, family)));
    all.filter(|(map, family)| {
        map.contents != Contents::Scratch
            && (map.scope == Scope::EachFamily || *family == IpFamily::V4)
    })
}

/// The size of a map, if it depends on the settings or the machine.
fn size(map: MapSpec, settings: &Settings, cpus: u32) -> Option<u32> {
    // In most kernels, each CPU sets 128 entries of an LRU map aside. Where that is all of them,
    // entries are evicted as soon as they are made.
    let lru = |least: u32| least.max(256 * cpus);
    let by_mode = |hybrid, ebpf| match settings.services.mode {
        ServiceMode::KubeProxy => 1,
        ServiceMode::Hybrid => hybrid,
        ServiceMode::Ebpf => ebpf,
    };
    match map {
        maps::FRONTENDS => Some(by_mode(32_768, 65_536)),
        maps::BACKENDS | maps::MEMBERS => Some(by_mode(65_536, 262_144)),
        maps::AFFINITY => Some(by_mode(1, lru(32_768))),
        maps::DATAGRAMS => Some(lru(4096)),
        maps::DENIALS | maps::EXCHANGES | maps::POD_DROPS | maps::PORT_NOTES | maps::HOST_NAMES => {
            Some(lru(2048))
        }
        maps::DNS_WORKSPACES => Some(cpus),
        // A connection has an entry for each direction.
        maps::FLOWS => Some(settings.datapath.max_flows.saturating_mul(2)),
        // The batch at each end of a queue is partly empty.
        maps::ADMITTED_BATCHES => Some(settings.datapath.max_flows / BATCH_LENGTH + 3 * cpus),
        _ => None,
    }
}

/// Has a folder with the programs of one release.
fn all_programs() -> PathBuf {
    maps::folder().join("programs")
}

/// New maps are pinned here until the verifier has accepted the programs. The objects of the two
/// families can share a map only by way of a pin.
fn staging() -> PathBuf {
    maps::folder().join("unfinished")
}

/// Has the verifier judge the programs unless it has already, and leaves nothing behind.
pub fn verify(families: &[IpFamily]) -> Result<()> {
    check_kernel()?;
    if all_programs().join(objects::digest(families)).is_dir() {
        return Ok(());
    }
    families.iter().try_for_each(|&family| {
        objects::verify_all(&mut objects::loader().load(objects::bytes_of(family))?, family)
    })
}

/// Makes the pinned maps and programs be this release's. The links are not touched.
pub fn load(settings: &Settings, families: &[IpFamily]) -> Result<Loaded> {
    check_kernel()?;
    mount_bpffs().context("cannot mount bpffs on /sys/fs/bpf")?;
    if staging().exists() {
        fs::remove_dir_all(staging())?;
    }
    [staging(), all_programs()].iter().try_for_each(fs::create_dir_all)?;

    let cpus =
        nr_cpus().map_err(|(_, error)| error).context("cannot count the CPUs")?.try_into()?;
    let size_of = |map| size(map, settings, cpus);
    // aya would reuse a pinned map of another size.
    let fits = |(map, family): Instance| {
        let pinned = MapInfo::from_pin(maps::pin_of(map, family));
        pinned.is_ok_and(|pinned| size_of(map).is_none_or(|size| size == pinned.max_entries()))
    };
    // A restart finds its own programs pinned, and is spared the verifier.
    let ours = all_programs().join(objects::digest(families));
    let is_current = ours.is_dir() && pinned_instances(families).all(fits);
    let is_kept = |it: Instance| is_current || (it.0.contents != Contents::FlowIndex && fits(it));
    let new: Vec<_> = pinned_instances(families).filter(|&it| !is_kept(it)).collect();
    if new.iter().any(|&(map, family)| family == IpFamily::V4 && POLICY_MAPS.contains(&map)) {
        policy::mark_as_blank().context("cannot note that the policy maps are new")?;
    }

    let create = |&family| Ok((family, create_maps(family, &new, size_of)?));
    let mut loaded = families.iter().map(create).collect::<Result<BTreeMap<_, _>>>()?;
    let outcome = if is_current { Ok(()) } else { pin_release(&mut loaded, &new, &ours) };
    let (programs, failure) = match outcome {
        Ok(()) => (pinned_programs(&ours)?, None),
        Err(error) => {
            let mut releases = fs::read_dir(all_programs())?;
            let Some(programs) =
                releases.find_map(|entry| pinned_programs(&entry.ok()?.path()).ok())
            else {
                return Err(error);
            };
            // The agent writes to all its maps, also to those that the previous programs lack.
            let mut lacking =
                new.iter().filter(|&&(map, family)| !maps::pin_of(map, family).exists());
            lacking.try_for_each(move_into_place)?;
            (programs, Some(error))
        }
    };
    fs::remove_dir_all(staging())?;
    if !families.contains(&IpFamily::V6) {
        unpin_ipv6().context("cannot remove IPv6's maps")?;
    }
    for (&family, object) in &mut loaded {
        let Some(Map::HashMap(fresh)) = object.take_map(maps::FLOWS.name) else {
            bail!("the object has no flow table");
        };
        FlowTable::resize(family, &fresh).context("cannot set up the flow table")?;
    }
    if failure.is_none() {
        migration::gather_released_maps()
            .context("cannot take over the previous release's maps")?;
        admissions::index_once(settings.datapath.max_flows, cpus)
            .context("cannot index the flow table")?;
    }
    let object = loaded.remove(&IpFamily::V4).context("the node does not carry IPv4")?;
    Ok(Loaded { programs, object, failure })
}

/// Loads a family's object, without its programs. It gets the pinned maps, apart from the `new` ones.
fn create_maps(
    family: IpFamily,
    new: &[Instance],
    size_of: impl Fn(MapSpec) -> Option<u32>,
) -> Result<Ebpf> {
    let mut loader = objects::loader();
    for &map in maps::ALL {
        // Only IPv4's copy of the DNS program runs.
        let size = size_of(map).filter(|_| map != maps::DNS_WORKSPACES || family == IpFamily::V4);
        size.map(|size| loader.map_max_entries(map.name, size));
        let owner = if map.scope == Scope::Shared { IpFamily::V4 } else { family };
        let folder = if new.contains(&(map, owner)) { staging() } else { maps::folder() };
        if map.contents != Contents::Scratch {
            loader.map_pin_path(map.name, folder.join(maps::pin_name(map, family)));
        }
    }
    loader.load(objects::bytes_of(family)).context("cannot create the eBPF maps")
}

/// Changes nothing unless the verifier accepts every program. The folder of the programs appears last
/// and whole, so a crash here only repeats the work.
fn pin_release(
    loaded: &mut BTreeMap<IpFamily, Ebpf>,
    new: &[Instance],
    folder: &Path,
) -> Result<()> {
    let unfinished = staging().join("programs");
    fs::create_dir(&unfinished)?;
    for (&family, object) in loaded {
        for name in objects::program_names(family) {
            objects::verified(object, &name)?.pin(unfinished.join(&name))?;
        }
    }
    fs::remove_dir_all(all_programs())?;
    new.iter().try_for_each(move_into_place)?;
    fs::create_dir(all_programs())?;
    Ok(fs::rename(unfinished, folder)?)
}

fn move_into_place(&(map, family): &Instance) -> io::Result<()> {
    fs::rename(staging().join(maps::pin_name(map, family)), maps::pin_of(map, family))
}

fn pinned_programs(folder: &Path) -> Result<Programs> {
    let open = |name: &str| SchedClassifier::from_pin(folder.join(name));
    let attached = Hook::ALL.iter().map(|&hook| Ok((hook, open(&program_name(hook))?)));
    let present = CalledProgram::ALL.into_iter().filter(|it| folder.join(it.name).exists());
    Ok(Programs {
        attached: attached.collect::<Result<_>>()?,
        called: present.map(|it| Ok((it.place, open(it.name)?))).collect::<Result<_>>()?,
    })
}

/// Removes what a node has pinned while it still had IPv6.
fn unpin_ipv6() -> io::Result<()> {
    let own = maps::ALL.iter().filter(|map| map.scope == Scope::EachFamily);
    let pins = own.map(|&map| maps::pin_of(map, IpFamily::V6));
    pins.filter(|pin| pin.exists()).try_for_each(fs::remove_file)
}

#[cfg(test)]
mod tests {
    use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_LRU_HASH, BPF_MAP_TYPE_LRU_PERCPU_HASH};

    use super::*;

    #[test]
    fn every_lru_map_grows_with_the_cpus() {
        let settings = crate::test_settings("services: {mode: ebpf}");
        let object = aya_obj::Object::parse(objects::bytes_of(IpFamily::V6)).unwrap();
        let lru_types = [BPF_MAP_TYPE_LRU_HASH, BPF_MAP_TYPE_LRU_PERCPU_HASH].map(|it| it as u32);
        let is_lru = |map: &&MapSpec| lru_types.contains(&object.maps[map.name].map_type());
        let lru_maps = maps::ALL.iter().filter(is_lru);
        let sizes: Vec<_> = lru_maps.map(|&map| (map.name, size(map, &settings, 192))).collect();
        assert!(
            !sizes.is_empty() && sizes.iter().all(|&(_, size)| size > Some(128 * 192)),
            "{sizes:?}"
        );
        assert_eq!(size(maps::DATAGRAMS, &settings, 2), Some(4096));
    }
}
