//! The options of ENIs and of their attachments, and the instance types that refuse them. The rules are those of the
//! SDK's model. It names no error codes, so the one here is a guess.

use super::{Refusal, refuse};
use crate::{InstanceType, Tags};

pub const EXPRESS: &str = "EnaSrdEnabled";
pub const EXPRESS_UDP: &str = "EnaSrdUdpSpecification.EnaSrdUdpEnabled";
pub const QUEUES: &str = "EnaQueueCount";

fn invalid(message: String) -> Result<(), Refusal> {
    refuse("InvalidParameterValue", message)
}

pub fn check_attachment(options: &Tags, instance: &InstanceType) -> Result<(), Refusal> {
    let is_on = |name| options.get(name).is_some_and(|value| value == "true");
    if is_on(EXPRESS) && !instance.has_ena_express {
        return invalid(format!("ENA Express is not supported on instance type {}", instance.name));
    }
    if is_on(EXPRESS_UDP) && !is_on(EXPRESS) {
        return invalid("ENA Express for UDP needs ENA Express".into());
    }
    let fits = |count: usize| count.is_power_of_two() && Some(count) <= instance.most_queues;
    match options.get(QUEUES) {
        Some(count) if !count.parse().is_ok_and(fits) => invalid(format!(
            "{count} ENA queues are not supported on instance type {}",
            instance.name
        )),
        _ => Ok(()),
    }
}

/// `instance` is the type that the ENI is attached to, if it is.
pub fn check_timeouts(timeouts: &Tags, instance: Option<&InstanceType>) -> Result<(), Refusal> {
    if let Some(instance) = instance.filter(|it| !it.takes_prefixes() && !timeouts.is_empty()) {
        return invalid(format!(
            "Connection tracking timeouts are not supported on instance type {}",
            instance.name
        ));
    }
    for (name, range) in [
        ("TcpEstablishedTimeout", 60..=432_000),
        ("UdpStreamTimeout", 60..=180),
        ("UdpTimeout", 30..=60),
    ] {
        if timeouts
            .get(name)
            .is_some_and(|value| !value.parse().is_ok_and(|seconds: u32| range.contains(&seconds)))
        {
            return invalid(format!("{name} must be from {} to {}", range.start(), range.end()));
        }
    }
    Ok(())
}
