//! A pod's unanswered queries. An answer counts only if it has the ends, the id and the question of one.

use podlane_abi::{Address, Carrier, DnsClient, DnsPacket, NameDigest};

use super::message::{self, Head};
use crate::{family::global, kernel::index, workspace::Workspace};

/// A digest of the resolver's address, `detail` and `rest`.
#[inline(always)]
pub fn digest_with_server(work: &Workspace, detail: u64, rest: NameDigest) -> u64 {
    let mix = |hash: u64, word: u32| {
        (hash ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(31)
    };
    work.config.key.prepend(detail, NameDigest(work.packet.server.words().fold(rest.0, mix))).0
}

/// The row that the message's query has, and its digest there.
#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "each half has its own use")]
fn find_row<'a>(work: &Workspace, client: &'a mut DnsClient) -> (&'a mut [u32; 30], u32) {
    let DnsPacket { client_port, carrier, .. } = work.packet;
    let asked = NameDigest(work.reader.asked.0 ^ u64::from(carrier == Carrier::SEGMENT));
    let digest =
        digest_with_server(work, work.reader.details << 16 | u64::from(client_port), asked);
    (&mut client.queries[index::<32>((digest >> 32) as u32)], digest as u32 | 1)
}

global! {
    /// Returns whether the message is a query. In a full row, the oldest gives way.
    pub fn note_query(work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        if message::read_head(work) != Head::Lookup || work.reader.is_response() {
            return false;
        }
        let (row, mut moved) = find_row(work, client);
        for place in row {
            moved = core::mem::replace(place, moved);
            if moved == 0 {
                break;
            }
        }
        true
    }
}

global! {
    /// Removes the query that the message answers. Returns false if there is none.
    pub fn take_query(work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        let (row, digest) = find_row(work, client);
        for place in row {
            if *place == digest {
                *place = 0;
                return true;
            }
        }
        false
    }
}
