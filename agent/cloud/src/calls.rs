//! The planner's actions, as EC2 requests.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::{
    operation::{
        create_network_interface::builders::CreateNetworkInterfaceFluentBuilder,
        create_tags::builders::CreateTagsFluentBuilder,
    },
    types::{Filter, NetworkInterface, NetworkInterfaceAttachmentChanges},
};
use ipnet::Ipv4Net;
use podlane_ipam::{
    Action, Amount, Api, EnaExpress, EniId, EniOption, EniView, Failure, Instance, NewEni, Outcome,
    Reply, SecurityGroupId, SubnetId, SubnetView, TrackingTimeouts,
};

use super::{
    Cloud,
    convert::{self, filter, signed},
};

pub(super) const PAGE_SIZE: i32 = 1000;

/// The token of the next page, if there is one.
pub(super) fn more(token: Option<String>) -> Option<String> {
    token.filter(|token| !token.is_empty())
}

impl Cloud {
    /// Carries `action` out, once. It always ends: each request has a time limit.
    pub async fn execute(&self, instance: &Instance, action: &Action) -> Outcome {
        let api = action.api();
        match action {
            Action::DescribeEnis => self.enis(instance).await.map(Reply::Enis),
            Action::DescribeSubnets => self.subnets(instance).await.map(Reply::Subnets),
            Action::FindStrays { tag, value } => self.strays(instance, tag, value).await,
            Action::Assign { eni, amount } => self.assign(eni, *amount).await,
            Action::Unassign { eni, blocks } => self.unassign(eni, blocks).await,
            Action::Create(new) => self.create(instance, new).await,
            Action::Attach { eni, device_index, options } => {
                let request = (self.ec2.attach_network_interface())
                    .instance_id(&instance.id)
                    .network_interface_id(eni.as_str())
                    .device_index(signed(*device_index))
                    .set_ena_srd_specification(
                        (options.express != EnaExpress::Disabled)
                            .then(|| convert::express_request(options.express)),
                    )
                    .set_ena_queue_count(options.queues.map(signed))
                    .network_card_index(signed(instance.limits.network_card));
                let reply = self.call(api, request.send()).await?;
                convert::parse(reply.attachment_id(), "attachment id").map(Reply::Attached)
            }
            Action::DeleteOnTermination { eni, attachment } => {
                let change = NetworkInterfaceAttachmentChanges::builder()
                    .attachment_id(attachment)
                    .delete_on_termination(true);
                let request = (self.ec2.modify_network_interface_attribute())
                    .network_interface_id(eni.as_str())
                    .attachment(change.build());
                self.call(api, request.send()).await.map(|_| Reply::Done)
            }
            Action::SetSecurityGroups { eni, groups } => {
                let request = (self.ec2.modify_network_interface_attribute())
                    .network_interface_id(eni.as_str())
                    .set_groups(Some(groups.iter().map(ToString::to_string).collect()));
                self.call(api, request.send()).await.map(|_| Reply::Done)
            }
            Action::SetOption { eni, option } => {
                let request = self
                    .ec2
                    .modify_network_interface_attribute()
                    .network_interface_id(eni.as_str());
                let request = match *option {
                    EniOption::Express(express) => {
                        request.ena_srd_specification(convert::express_request(express))
                    }
                    EniOption::Tracking(timeouts) => request
                        .connection_tracking_specification(convert::tracking_request(timeouts)),
                };
                self.call(api, request.send()).await.map(|_| Reply::Done)
            }
            Action::Tag { eni, tags } => {
                self.call(api, self.tag_request(eni, tags).send()).await.map(|_| Reply::Done)
            }
            Action::Detach { attachment, .. } => {
                let request = self.ec2.detach_network_interface().attachment_id(attachment);
                self.call(api, request.send()).await.map(|_| Reply::Done)
            }
            Action::Delete { eni } => {
                let request =
                    self.ec2.delete_network_interface().network_interface_id(eni.as_str());
                self.call(api, request.send()).await.map(|_| Reply::Done)
            }
        }
    }

    /// The primary ENI, and those on the network card that the instance's limits are about.
    pub async fn enis(&self, instance: &Instance) -> Result<Vec<EniView>, Failure> {
        self.enis_with_ranges(instance, |_| true).await
    }

    /// Describes the ENIs, of which only the chosen get their subnet's range. Learning one can take a call that
    /// the IAM policy for IPv6 does not allow.
    pub async fn enis_with_ranges(
        &self,
        instance: &Instance,
        needs_range: fn(&EniView) -> bool,
    ) -> Result<Vec<EniView>, Failure> {
        let mut views = self.enis_on_all_cards(instance).await?;
        views.retain(|it| it.card == instance.limits.network_card || it.id == instance.primary.id);
        for view in views.iter_mut().filter(|view| needs_range(view) && !self.is_imds_only) {
            view.subnet = self.range_of(instance, &view.subnet_id).await?;
        }
        Ok(views)
    }

    /// Every ENI that is attached to the instance. Their subnets' ranges are not looked up.
    pub async fn enis_on_all_cards(&self, instance: &Instance) -> Result<Vec<EniView>, Failure> {
        if self.is_imds_only {
            return self.enis_in_imds().await.map_err(|it| Failure::Unreachable(it.to_string()));
        }
        let described = self.describe(vec![filter("attachment.instance-id", &instance.id)]).await?;
        let views = described.iter().map(|eni| convert::eni(eni, Ipv4Net::default()));
        let mut views = views.collect::<Result<Vec<_>, _>>()?;
        views.retain(|view| view.attachment.is_some());
        Ok(views)
    }

    /// The security groups of those of these ENIs that exist.
    pub async fn groups_of(
        &self,
        enis: &BTreeSet<EniId>,
    ) -> Result<BTreeMap<EniId, Vec<SecurityGroupId>>, Failure> {
        let ids = Filter::builder()
            .name("network-interface-id")
            .set_values(Some(enis.iter().map(ToString::to_string).collect()));
        let described = self.describe(vec![ids.build()]).await?;
        let views = described.iter().map(|eni| convert::eni(eni, Ipv4Net::default()));
        views.map(|view| view.map(|view| (view.id, view.security_groups))).collect()
    }

    /// The subnets in the instance's VPC and zone, with their free counts.
    pub async fn subnets(&self, instance: &Instance) -> Result<Vec<SubnetView>, Failure> {
        let request = (self.ec2.describe_subnets())
            .filters(filter("vpc-id", &instance.vpc_id))
            .filters(filter("availability-zone", &instance.zone))
            .max_results(PAGE_SIZE);
        let (mut views, mut token) = (Vec::new(), None);
        loop {
            let request = request.clone().set_next_token(token);
            let page = self.call(Api::DescribeSubnets, request.send()).await?;
            views.extend(page.subnets().iter().filter_map(convert::subnet));
            token = more(page.next_token);
            if token.is_none() {
                break;
            }
        }
        self.shared().ranges.extend(views.iter().map(|view| (view.id.clone(), view.range)));
        Ok(views)
    }

    async fn describe(&self, filters: Vec<Filter>) -> Result<Vec<NetworkInterface>, Failure> {
        let request = self
            .ec2
            .describe_network_interfaces()
            .set_filters(Some(filters))
            .max_results(PAGE_SIZE);
        let (mut enis, mut token) = (Vec::new(), None);
        loop {
            let request = request.clone().set_next_token(token);
            let page = self.call(Api::DescribeNetworkInterfaces, request.send()).await?;
            enis.extend(page.network_interfaces.unwrap_or_default());
            token = more(page.next_token);
            if token.is_none() {
                return Ok(enis);
            }
        }
    }

    /// A subnet's range. For one outside the instance's VPC, which only a foreign ENI can be in,
    /// it is 0.0.0.0/0.
    async fn range_of(&self, instance: &Instance, subnet: &SubnetId) -> Result<Ipv4Net, Failure> {
        if *subnet == instance.primary.subnet_id {
            return Ok(instance.primary.subnet);
        }
        if !self.shared().ranges.contains_key(subnet) {
            self.subnets(instance).await?;
        }
        Ok(self.shared().ranges.get(subnet).copied().unwrap_or_default())
    }

    async fn strays(&self, instance: &Instance, tag: &str, value: &str) -> Outcome {
        let filters = vec![
            filter("status", "available"),
            filter("vpc-id", &instance.vpc_id),
            filter(&format!("tag:{tag}"), value),
        ];
        // A stray is only ever deleted, so its subnet's range does not matter.
        let view = |eni| convert::eni(eni, Ipv4Net::default()).ok();
        Ok(Reply::Strays(self.describe(filters).await?.iter().filter_map(view).collect()))
    }

    async fn assign(&self, eni: &EniId, amount: Amount) -> Outcome {
        let request = self.ec2.assign_private_ip_addresses().network_interface_id(eni.as_str());
        let request = match amount {
            Amount::Addresses(n) => request.secondary_private_ip_address_count(signed(n)),
            Amount::Prefixes(n) => request.ipv4_prefix_count(signed(n)),
        };
        let reply = self.call(Api::AssignPrivateIpAddresses, request.send()).await?;
        let addresses =
            reply.assigned_private_ip_addresses().iter().map(|a| a.private_ip_address());
        convert::blocks(addresses, reply.assigned_ipv4_prefixes()).map(Reply::Assigned)
    }

    async fn unassign(&self, eni: &EniId, blocks: &[Ipv4Net]) -> Outcome {
        let request = self.ec2.unassign_private_ip_addresses().network_interface_id(eni.as_str());
        let request = blocks.iter().fold(request, |request, block| match block.prefix_len() {
            32 => request.private_ip_addresses(block.addr().to_string()),
            _ => request.ipv4_prefixes(block.to_string()),
        });
        self.call(Api::UnassignPrivateIpAddresses, request.send()).await.map(|_| Reply::Done)
    }

    async fn create(&self, instance: &Instance, new: &NewEni) -> Outcome {
        let range = self.range_of(instance, &new.subnet).await?;
        let request = self.create_request(instance, new);
        let reply = self.call(Api::CreateNetworkInterface, request.send()).await?;
        let eni = reply.network_interface.unwrap_or_else(|| NetworkInterface::builder().build());
        Ok(Reply::Created(Box::new(convert::eni(&eni, range)?)))
    }

    pub(super) fn tag_request(
        &self,
        eni: &EniId,
        tags: &BTreeMap<String, String>,
    ) -> CreateTagsFluentBuilder {
        self.ec2.create_tags().resources(eni.as_str()).set_tags(Some(convert::tag_list(tags)))
    }

    pub(super) fn create_request(
        &self,
        instance: &Instance,
        new: &NewEni,
    ) -> CreateNetworkInterfaceFluentBuilder {
        let tracking = (new.tracking != TrackingTimeouts::default())
            .then(|| convert::tracking_request(new.tracking));
        let request = (self.ec2.create_network_interface())
            .client_token(&new.token)
            .subnet_id(new.subnet.as_str())
            // Tools that clean up after a cluster look for aws-node's description.
            .description(format!("aws-K8S-{}", instance.id))
            .set_connection_tracking_specification(tracking)
            .set_ipv6_prefix_count(new.with_ipv6_prefix.then_some(1))
            .tag_specifications(convert::eni_tags(&new.tags, new.created_at));
        let request = new.security_groups.iter().fold(request, |r, group| r.groups(group.as_str()));
        match new.amount {
            Amount::Addresses(0) => request,
            Amount::Addresses(n) => request.secondary_private_ip_address_count(signed(n)),
            Amount::Prefixes(n) => request.ipv4_prefix_count(signed(n)),
        }
    }
}
