//! EC2's rate limits: a token bucket for each action, shared by the whole account.

use std::collections::HashMap;
use std::time::Instant;

use crate::Call;

#[derive(Default)]
pub struct RateLimits {
    /// The tokens left and when they were counted, by action and by whether it was unfiltered.
    buckets: HashMap<(String, bool), (f64, Instant)>,
}

impl RateLimits {
    pub fn admits(&mut self, call: &Call, now: Instant) -> bool {
        let describes = call.action.starts_with("Describe");
        let unfiltered = describes && call.parameters.keys().all(|name| name == "DryRun");
        let (burst, refill) = match call.action.as_str() {
            _ if unfiltered => (50.0, 10.0),
            _ if describes => (100.0, 20.0),
            "AttachNetworkInterface" | "DetachNetworkInterface" => (50.0, 5.0),
            "CreateTags" => (100.0, 10.0),
            _ => (100.0, 5.0),
        };
        let (tokens, counted) =
            self.buckets.entry((call.action.clone(), unfiltered)).or_insert((burst, now));
        *tokens = f64::min(burst, *tokens + refill * (now - *counted).as_secs_f64());
        *counted = now;
        let admitted = *tokens >= 1.0;
        if admitted {
            *tokens -= 1.0;
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use super::*;

    fn admitted(limits: &mut RateLimits, action: &str, now: Instant) -> usize {
        let call = Call {
            access_key: String::new(),
            action: action.into(),
            node: None,
            parameters: BTreeMap::new(),
            error: None,
        };
        (0..1000).filter(|_| limits.admits(&call, now)).count()
    }

    #[test]
    fn each_action_has_its_own_burst_and_refill() {
        let (mut limits, start) = (RateLimits::default(), Instant::now());
        for (action, burst, refill) in [
            ("AssignPrivateIpAddresses", 100, 5),
            ("AttachNetworkInterface", 50, 5),
            ("DescribeSubnets", 50, 10),
        ] {
            assert_eq!(admitted(&mut limits, action, start), burst);
            assert_eq!(admitted(&mut limits, action, start + Duration::from_secs(1)), refill);
        }
    }
}
