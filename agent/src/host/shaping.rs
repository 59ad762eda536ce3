//! Limits the rate at which a link sends, with a token bucket as its qdisc.

use anyhow::{Context, Result};
use futures::StreamExt;
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcHandle, TcMessage, TcOption},
};
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};

use super::{Host, Link};

/// The attributes of `tbf`, from `linux/pkt_sched.h`.
const PARAMETERS: u16 = 1;
const RATE: u16 = 4;
const BURST: u16 = 6;

/// A burst must hold a whole batch of segments.
const LEAST_BURST: u64 = 128 * 1024;

impl Host {
    pub(super) async fn limit_rate(&self, link: &Link, bits_a_second: u64) -> Result<()> {
        if bits_a_second == 0 {
            return Ok(());
        }
        let mut message = TcMessage::with_index(link.index.cast_signed());
        message.header.parent = TcHandle::ROOT;
        message.attributes = vec![
            TcAttribute::Kind("tbf".into()),
            TcAttribute::Options(options(bits_a_second.div_ceil(8))),
        ];
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewQueueDiscipline(message));
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
        match self.0.clone().request(request)?.next().await.map(|reply| reply.payload) {
            Some(NetlinkPayload::Error(error)) if error.code.is_some() => Err(error.to_io())
                .with_context(|| format!("cannot limit the rate of {}", link.name)),
            _ => Ok(()),
        }
    }
}

/// The bucket holds a tenth of a second's bytes, and a packet waits for at most 25 ms beyond that.
/// Runtimes ask for a burst of half a gigabyte, which would leave most transfers unlimited.
fn options(bytes_a_second: u64) -> Vec<TcOption> {
    const ETHERNET: u8 = 1;
    let word = |number: u64| u32::try_from(number).unwrap_or(u32::MAX).to_ne_bytes();
    let burst = LEAST_BURST.max(bytes_a_second / 10);
    // `tc_tbf_qopt`: the rate, a peak rate that is not used, the queue's size, and two older fields.
    let rate = [&[0, ETHERNET, 0, 0, 0, 0, 0, 0][..], &word(bytes_a_second)].concat();
    let parameters = [&rate[..], &[0; 12], &word(burst + bytes_a_second / 40), &[0; 8]].concat();
    [
        (PARAMETERS, parameters),
        (RATE, bytes_a_second.to_ne_bytes().into()),
        (BURST, word(burst).into()),
    ]
    .map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value)))
    .into()
}
