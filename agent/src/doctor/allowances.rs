//! Whether EC2 has dropped packets that exceeded the instance's allowances.

use super::{Finding, ok, together, warn};
use crate::allowances::EniCounters;

/// Short bursts exceed the allowances for bandwidth on most instances, so those are no finding.
pub(super) fn examine(counters: &EniCounters) -> Finding {
    if counters.exceeded().next().is_none() {
        return ok("the ENIs' driver does not count packets over EC2's allowances");
    }
    let exceeded = || counters.exceeded().filter(|&(_, _, packets)| packets > 0);
    let dropped = exceeded().filter_map(|(link, allowance, packets)| {
        Some(warn(format!(
            "EC2 has dropped {packets} packets of {link} over the {} allowance: {}",
            allowance.name, allowance.remedy?
        )))
    });
    let queued: Vec<_> = exceeded()
        .map(|(link, allowance, packets)| format!("{packets} over {} on {link}", allowance.name))
        .collect();
    if queued.is_empty() {
        return ok("no packet has exceeded EC2's allowances");
    }
    together(dropped, format!("EC2 has queued or dropped packets in bursts: {}", queued.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::{super::Grade, *};

    #[test]
    fn only_an_allowance_that_drops_at_once_is_a_warning() {
        for (counter, status, text) in [
            (("rx_packets", 9), Grade::Ok, "does not count"),
            (("conntrack_allowance_exceeded", 0), Grade::Ok, "no packet"),
            (("bw_in_allowance_exceeded", 9), Grade::Ok, "9 over bw_in on ens5"),
            (("linklocal_allowance_exceeded", 9), Grade::Warn, "cache DNS"),
            (("conntrack_allowance_exceeded", 9), Grade::Warn, "dropped 9 packets of ens5"),
        ] {
            let Finding(found, message) = examine(&EniCounters::of_one_link(&[counter]));
            assert!(found == status && message.contains(text), "{counter:?}: {message}");
        }
    }
}
