//! The few `bpf(2)` commands that aya lacks.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::Pod;

const MAP_DELETE_ELEM: u32 = 3;
const OBJ_PIN: u32 = 6;
const OBJ_GET: u32 = 7;
const PROG_QUERY: u32 = 16;
const MAP_LOOKUP_BATCH: u32 = 24;

/// # Safety
///
/// `attributes` is the member of `union bpf_attr` that `command` takes, and the addresses in it
/// are valid for what the command does with them.
unsafe fn bpf<T>(command: u32, attributes: &mut T) -> io::Result<libc::c_long> {
    // SAFETY: the caller's promise.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn address<T>(data: &mut [T]) -> u64 {
    data.as_mut_ptr().expose_provenance() as u64
}

/// Empties a slot of an array of maps.
pub fn clear_slot(map: BorrowedFd<'_>, slot: u32) -> io::Result<()> {
    #[repr(C)]
    struct Element(i32, u32, u64);
    let mut key = [slot];
    // SAFETY: the attributes are the map and the address of a key, which for an array is a `u32`.
    unsafe { bpf(MAP_DELETE_ELEM, &mut Element(map.as_raw_fd(), 0, address(&mut key))) }.map(drop)
}

fn at_pin(command: u32, pin: &Path, descriptor: i32) -> io::Result<libc::c_long> {
    #[repr(C)]
    struct Object(u64, i32, u32);
    let mut pin = CString::new(pin.as_os_str().as_bytes())?.into_bytes_with_nul();
    // SAFETY: both commands take a path that ends with a zero, a descriptor and flags.
    unsafe { bpf(command, &mut Object(address(&mut pin), descriptor, 0)) }
}

/// Opens whatever is pinned at a path, be it a map or a program.
pub fn open_pin(pin: &Path) -> io::Result<OwnedFd> {
    let descriptor = at_pin(OBJ_GET, pin, 0)?.try_into().map_err(io::Error::other)?;
    // SAFETY: the command returns a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn pin(object: BorrowedFd<'_>, pin: &Path) -> io::Result<()> {
    at_pin(OBJ_PIN, pin, object.as_raw_fd()).map(drop)
}

/// The ids of the programs on one TCX hook of a link.
pub fn tcx_programs(ifindex: u32, is_ingress: bool) -> io::Result<Vec<u32>> {
    const TCX_INGRESS: u32 = 46;
    const TCX_EGRESS: u32 = 47;
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        ifindex: u32,
        attach_type: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        rest: [u32; 9],
    }
    // A hook holds at most 64 programs.
    let mut ids = vec![0_u32; 64];
    let attach_type = if is_ingress { TCX_INGRESS } else { TCX_EGRESS };
    let mut query =
        Query { ifindex, attach_type, ids: address(&mut ids), count: 64, ..Query::default() };
    // SAFETY: `ids` has room for `count` ids, and no other address is given.
    unsafe { bpf(PROG_QUERY, &mut query) }?;
    ids.truncate(query.count as usize);
    Ok(ids)
}

/// Calls `visit` with each entry of a hash map. Unlike a walk from key to key, this does not start
/// again when an entry is deleted under it.
///
/// The map's keys and values may be shorter than `K` and `V`, which are then filled up with zeros,
/// or longer. An entry whose key goes on with anything but zeros is skipped.
pub fn for_each_entry<K: Pod, V: Pod>(
    map: &aya::maps::MapData,
    mut visit: impl FnMut(K, V),
) -> anyhow::Result<()> {
    use std::os::fd::AsFd;
    const BATCH: u32 = 2048;
    #[derive(Default)]
    #[repr(C)]
    struct Batch {
        from: u64,
        next: u64,
        keys: u64,
        values: u64,
        count: u32,
        map: i32,
    }
    let info = map.info()?;
    let (key_size, value_size) = (info.key_size() as usize, info.value_size() as usize);
    let mut keys = vec![0_u8; BATCH as usize * key_size];
    let mut values = vec![0_u8; BATCH as usize * value_size];
    let mut bucket = [0_u32];
    let mut batch =
        Batch { next: address(&mut bucket), map: map.fd().as_fd().as_raw_fd(), ..Batch::default() };
    loop {
        (batch.keys, batch.values, batch.count) = (address(&mut keys), address(&mut values), BATCH);
        // SAFETY: the buffers hold `count` keys and values of the map's sizes, and a hash map's
        // position is a `u32`.
        let is_last = match unsafe { bpf(MAP_LOOKUP_BATCH, &mut batch) } {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            result => result.is_err(),
        };
        let entries = keys.chunks(key_size).zip(values.chunks(value_size));
        for (key, value) in entries.take(batch.count as usize) {
            if key.iter().skip(size_of::<K>()).all(|&byte| byte == 0) {
                visit(zero_extended(key), zero_extended(value));
            }
        }
        if is_last {
            return Ok(());
        }
        batch.from = batch.next;
    }
}

/// The `T` that starts with `bytes`, and goes on with zeros if they are too few.
fn zero_extended<T: Pod>(bytes: &[u8]) -> T {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: no more is copied than both hold, and any bytes make a `T`.
    unsafe {
        value.as_mut_ptr().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(size_of::<T>()));
        value.assume_init()
    }
}

/// Reads a record of a ring buffer.
pub fn record<T: Pod>(bytes: &[u8]) -> Option<T> {
    (bytes.len() >= size_of::<T>()).then(|| zero_extended(bytes))
}
