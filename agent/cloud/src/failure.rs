//! What EC2's errors mean to the planner.

use std::{error::Error, iter::successors};

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use podlane_ipam::Failure;

/// EC2 appends an encoded blob of a kilobyte to a denial, which is of no use in an Event.
const DENIAL_BLOB: &str = " Encoded authorization failure message";

pub(super) fn classify<E: ProvideErrorMetadata + Error + 'static>(error: &SdkError<E>) -> Failure {
    let server_fault = error.raw_response().is_some_and(|reply| reply.status().is_server_error());
    match error.code() {
        Some(code) => by_code(code, error.message().unwrap_or_default(), server_fault),
        None if causes(error).any(is_about_credentials) => Failure::Credentials(chain(error)),
        None => Failure::Unreachable(chain(error)),
    }
}

/// The SDK has no public type for a provider that takes too long, as one with no route to STS does.
fn is_about_credentials(cause: &(dyn Error + 'static)) -> bool {
    cause.is::<CredentialsError>()
        || cause.to_string().starts_with("credential resolution timed out")
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    successors(Some(error), |&error| error.source())
}

/// An error and its sources, on one line.
pub(super) fn chain(error: &(dyn Error + 'static)) -> String {
    causes(error)
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
        .replace(char::is_control, " ")
}

fn by_code(code: &str, message: &str, server_fault: bool) -> Failure {
    let lower = message.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
    let brief = message.split(DENIAL_BLOB).next().unwrap_or(message);
    let detail = format!("{code}: {}", brief.replace(char::is_control, " "));
    match code {
        "RequestLimitExceeded" | "Throttling" => Failure::Throttled,
        "UnauthorizedOperation" | "AccessDenied" => Failure::Denied(detail),
        "AuthFailure"
        | "ExpiredToken"
        | "InvalidClientTokenId"
        | "OptInRequired"
        | "RequestExpired"
        | "SignatureDoesNotMatch" => Failure::Credentials(detail),
        "InsufficientFreeAddressesInSubnet" => Failure::SubnetFull,
        "InsufficientCidrBlocks" => Failure::NoFreePrefix,
        "PrivateIpAddressLimitExceeded" | "InvalidInterface.IpAddressLimitExceeded" => {
            Failure::EniFull
        }
        "AttachmentLimitExceeded" => Failure::NoEniSlot,
        "InvalidNetworkInterface.InUse" => Failure::InUse,
        "InvalidNetworkInterfaceID.NotFound" | "InvalidAttachmentID.NotFound" => Failure::NotFound,
        "InvalidParameterValue" if says(&["device index"]) => Failure::IndexTaken,
        "InvalidParameterValue" if says(&["in use"]) => Failure::InUse,
        "InvalidParameterValue" if says(&["not assigned"]) => Failure::NotFound,
        "InvalidParameterValue"
            if says(&["subnet", "addresses or prefixes"])
                && says(&["enough", "sufficient", "exhaust"]) =>
        {
            Failure::SubnetFull
        }
        "InternalError" | "ServiceUnavailable" | "Unavailable" => Failure::Unreachable(detail),
        _ if server_fault => Failure::Unreachable(detail),
        _ => Failure::Rejected(detail),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalid_parameter_is_told_apart_by_its_message() {
        let failure = |message| by_code("InvalidParameterValue", message, false);
        let taken = "Instance 'i-1' already has an interface attached at device index '1'.";
        assert_eq!(failure(taken), Failure::IndexTaken);
        assert_eq!(failure("Network interface 'eni-1' is currently in use."), Failure::InUse);
        let full = "There aren't sufficient free Ipv4 addresses or prefixes";
        assert_eq!(failure(full), Failure::SubnetFull);
        assert!(matches!(failure("Tag value exceeds the maximum"), Failure::Rejected(_)));
    }

    #[test]
    fn a_server_fault_may_have_taken_effect_but_throttling_has_not() {
        assert!(matches!(by_code("Novel", "", true), Failure::Unreachable(_)));
        assert_eq!(by_code("RequestLimitExceeded", "", true), Failure::Throttled);
    }

    #[test]
    fn a_denial_loses_its_encoded_blob() {
        let message = "You are not authorized. Encoded authorization failure message: AAAA";
        let expected = Failure::Denied("UnauthorizedOperation: You are not authorized.".to_owned());
        assert_eq!(by_code("UnauthorizedOperation", message, false), expected);
    }
}
