//! Finding out what IAM allows, without changing anything.

use aws_sdk_ec2::types::NetworkInterfaceAttachmentChanges;
use podlane_ipam::{
    Amount, Api, EniView, Failure, Housekeeping, Instance, NewEni, PrefixCall, TrackingTimeouts,
};
use podlane_settings::IpFamilies;

use super::{Cloud, convert::filter};

/// Assign and unassign have no dry run. They are probed with this address, which is reserved for
/// documentation and so is in no subnet: a caller who is allowed gets a parameter error.
const NOBODYS_ADDRESS: &str = "198.51.100.1";
/// The IPv6 calls are probed with this address, from the range for packets that are to be discarded.
const NOBODYS_IPV6_ADDRESS: &str = "100::1";

/// What IAM says to one action.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Permission {
    pub api: Api,
    pub verdict: PermissionVerdict,
}

/// The result of a probe.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PermissionVerdict {
    Allowed,
    Denied(String),
    /// EC2 refused the probe for the account's request rate, which says nothing about IAM.
    Throttled,
    /// The probe has not reached EC2, or no answer came back.
    Unanswered(String),
    /// EC2's answer does not tell.
    Unknown(String),
}

/// A call is known to have passed IAM only if it worked, if it was a dry run that would have, or if
/// EC2 objected to [`NOBODYS_ADDRESS`].
fn verdict<T>(api: Api, result: Result<T, Failure>) -> PermissionVerdict {
    let names_an_address = matches!(
        api,
        Api::AssignIpv6Addresses | Api::AssignPrivateIpAddresses | Api::UnassignPrivateIpAddresses
    );
    match result {
        Ok(_) => PermissionVerdict::Allowed,
        Err(Failure::Rejected(detail)) if detail.starts_with("DryRunOperation") => {
            PermissionVerdict::Allowed
        }
        Err(Failure::Rejected(detail))
            if names_an_address && detail.starts_with("InvalidParameterValue") =>
        {
            PermissionVerdict::Allowed
        }
        Err(Failure::NotFound | Failure::EniFull) if names_an_address => PermissionVerdict::Allowed,
        Err(Failure::Denied(detail)) => PermissionVerdict::Denied(detail),
        Err(Failure::Throttled) => PermissionVerdict::Throttled,
        Err(failure @ (Failure::Unreachable(_) | Failure::Credentials(_))) => {
            PermissionVerdict::Unanswered(failure.to_string())
        }
        Err(failure) => PermissionVerdict::Unknown(failure.to_string()),
    }
}

macro_rules! probe {
    ($cloud:ident, $api:ident, $request:expr) => {
        (Api::$api, verdict(Api::$api, $cloud.call(Api::$api, $request.send()).await))
    };
}

impl Cloud {
    /// Probes every action that the agent needs. These calls count in [`Cloud::counts`].
    pub async fn probe_permissions(
        &self,
        instance: &Instance,
        housekeeping: &Housekeeping,
        families: IpFamilies,
    ) -> Vec<Permission> {
        if self.is_imds_only {
            return Vec::new();
        }
        let enis = if families.has_ipv4() {
            self.enis(instance).await
        } else {
            self.execute_for_prefix(instance, PrefixCall::Describe).await.map(|_| Vec::new())
        };
        if let Err(failure @ (Failure::Unreachable(_) | Failure::Credentials(_))) = &enis {
            let verdict = PermissionVerdict::Unanswered(failure.to_string());
            return vec![Permission { api: Api::DescribeNetworkInterfaces, verdict }];
        }
        let (ec2, views) = (&self.ec2, enis.clone().unwrap_or_default());
        let types =
            ec2.describe_instance_types().instance_types(instance.instance_type.as_str().into());
        let mut verdicts = vec![
            (Api::DescribeNetworkInterfaces, verdict(Api::DescribeNetworkInterfaces, enis)),
            probe!(self, DescribeInstanceTypes, types),
            probe!(
                self,
                DescribeTags,
                ec2.describe_tags().filters(filter("resource-id", &instance.id))
            ),
        ];
        if families.has_ipv6() && housekeeping.provisions {
            let assign =
                ec2.assign_ipv6_addresses().network_interface_id(instance.primary.id.as_str());
            verdicts.push(probe!(
                self,
                AssignIpv6Addresses,
                assign.ipv6_addresses(NOBODYS_IPV6_ADDRESS)
            ));
        }
        if families.has_ipv4() {
            let subnets = verdict(Api::DescribeSubnets, self.subnets(instance).await);
            verdicts.insert(1, (Api::DescribeSubnets, subnets));
        }
        if families.has_ipv4() && housekeeping.provisions {
            verdicts.extend(self.probe_pools_changes(instance, housekeeping, &views).await);
        }
        verdicts.into_iter().map(|(api, verdict)| Permission { api, verdict }).collect()
    }

    async fn probe_pools_changes(
        &self,
        instance: &Instance,
        housekeeping: &Housekeeping,
        views: &[EniView],
    ) -> Vec<(Api, PermissionVerdict)> {
        let (ec2, primary) = (&self.ec2, instance.primary.id.as_str());
        let assign = ec2.assign_private_ip_addresses().network_interface_id(primary);
        let unassign = ec2.unassign_private_ip_addresses().network_interface_id(primary);
        let create = self.create_request(instance, &sample_eni(instance, housekeeping, views));
        let tag = self.tag_request(&instance.primary.id, &housekeeping.tags_for(&instance.id));
        let mut verdicts = Vec::from([
            probe!(self, AssignPrivateIpAddresses, assign.private_ip_addresses(NOBODYS_ADDRESS)),
            probe!(
                self,
                UnassignPrivateIpAddresses,
                unassign.private_ip_addresses(NOBODYS_ADDRESS)
            ),
            probe!(self, CreateNetworkInterface, create.dry_run(true)),
        ]);
        if housekeeping.tags_existing_enis() {
            verdicts.push(probe!(self, CreateTags, tag.dry_run(true)));
        }

        // The primary cannot be detached, which EC2 may say before it asks IAM.
        let is_own =
            |eni: &&EniView| eni.id != instance.primary.id && eni.is_made_for(&instance.id);
        let own = views.iter().find(is_own);
        let subject = own.or(views.iter().find(|eni| eni.id == instance.primary.id));
        if let Some(EniView { id, attachment: Some(attachment), .. }) = subject {
            let change = NetworkInterfaceAttachmentChanges::builder()
                .attachment_id(&attachment.id)
                .delete_on_termination(attachment.delete_on_termination);
            let attach = ec2.attach_network_interface().instance_id(&instance.id).device_index(1);
            let modify = ec2.modify_network_interface_attribute().attachment(change.build());
            let (detach, delete) = (ec2.detach_network_interface(), ec2.delete_network_interface());
            let id = id.as_str();
            let on_eni = [
                probe!(self, AttachNetworkInterface, attach.network_interface_id(id).dry_run(true)),
                probe!(
                    self,
                    ModifyNetworkInterfaceAttribute,
                    modify.network_interface_id(id).dry_run(true)
                ),
                probe!(
                    self,
                    DetachNetworkInterface,
                    detach.attachment_id(&attachment.id).dry_run(true)
                ),
                probe!(self, DeleteNetworkInterface, delete.network_interface_id(id).dry_run(true)),
            ];
            let may_be_scoped = own.is_none() && housekeeping.cluster_name.is_some();
            verdicts.extend(on_eni.map(|(api, verdict)| (api, soften(verdict, may_be_scoped))));
        }
        verdicts
    }
}

/// A policy that is scoped to the cluster's tag rightly denies these actions on the primary ENI.
fn soften(verdict: PermissionVerdict, may_be_scoped: bool) -> PermissionVerdict {
    match verdict {
        PermissionVerdict::Denied(_) if may_be_scoped => PermissionVerdict::Unknown(
            "denied on the primary ENI, which is right only for a policy scoped to the cluster's tag"
                .to_owned(),
        ),
        other => other,
    }
}

fn sample_eni(instance: &Instance, housekeeping: &Housekeeping, enis: &[EniView]) -> NewEni {
    let primary = enis.iter().find(|eni| eni.id == instance.primary.id);
    NewEni {
        token: format!("podlane-probe-{:016x}", fastrand::u64(..)),
        subnet: instance.primary.subnet_id.clone(),
        security_groups: primary.map(|eni| eni.security_groups.clone()).unwrap_or_default(),
        tracking: TrackingTimeouts::default(),
        amount: Amount::Addresses(1),
        with_ipv6_prefix: false,
        tags: housekeeping.tags_for(&instance.id),
        created_at: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_from_beyond_iam_counts_as_allowed() {
        let is_allowed = |api, detail: &str| {
            verdict::<()>(api, Err(Failure::Rejected(detail.into()))) == PermissionVerdict::Allowed
        };
        assert!(is_allowed(Api::CreateNetworkInterface, "DryRunOperation: it would have worked"));
        assert!(is_allowed(
            Api::AssignPrivateIpAddresses,
            "InvalidParameterValue: not in the subnet"
        ));
        assert!(!is_allowed(Api::CreateNetworkInterface, "InvalidParameterValue: bad tag"));
        assert!(!is_allowed(Api::AssignPrivateIpAddresses, "Blocked: this account is blocked"));
    }
}
