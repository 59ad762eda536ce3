"""Drives the lab's EC2 with boto3, from node1. The region is given; the credentials come from IMDS."""

import ipaddress
import time
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

ec2 = boto3.client("ec2", region_name="us-west-2", config=Config(retries={"total_max_attempts": 1}))
CLUSTER_TAG: Any = [
    {"ResourceType": "network-interface", "Tags": [{"Key": "cluster.k8s.amazonaws.com/name", "Value": "lab"}]}
]


def instance(name: str) -> str:
    """The policy does not allow DescribeInstances, but the tags name each instance."""
    filters: Any = [{"Name": "key", "Values": ["Name"]}, {"Name": "value", "Values": [name]}]
    return ec2.describe_tags(Filters=filters)["Tags"][0]["ResourceId"]


def subnet(name: str) -> str:
    return ec2.describe_subnets(Filters=[{"Name": "tag:name", "Values": [name]}])["Subnets"][0]["SubnetId"]


def create(where: str = "main", **more: Any) -> str:
    return ec2.create_network_interface(SubnetId=subnet(where), **more)["NetworkInterface"]["NetworkInterfaceId"]


def attach(eni: str, node: str, index: int) -> str:
    return ec2.attach_network_interface(NetworkInterfaceId=eni, InstanceId=instance(node), DeviceIndex=index)[
        "AttachmentId"
    ]


def describe(eni: str) -> Any:
    return ec2.describe_network_interfaces(NetworkInterfaceIds=[eni])["NetworkInterfaces"][0]


class Case(unittest.TestCase):
    @contextmanager
    def refused(self, code: str) -> Iterator[None]:
        with self.assertRaises(ClientError) as caught:
            yield
        self.assertEqual(caught.exception.response["Error"]["Code"], code)


class PlainPolicy(Case):
    def test_an_eni_is_created_attached_filled_detached_and_deleted(self) -> None:
        eni = create(Description="<pods> & more", TagSpecifications=CLUSTER_TAG)
        attachment = attach(eni, "node1", 1)
        ec2.modify_network_interface_attribute(
            NetworkInterfaceId=eni, Attachment={"AttachmentId": attachment, "DeleteOnTermination": True}
        )
        granted = ec2.assign_private_ip_addresses(NetworkInterfaceId=eni, SecondaryPrivateIpAddressCount=8)
        prefixes = ec2.assign_private_ip_addresses(NetworkInterfaceId=eni, Ipv4PrefixCount=1)["AssignedIpv4Prefixes"]
        self.assertEqual(ipaddress.ip_network(prefixes[0]["Ipv4Prefix"], strict=True).prefixlen, 28)
        with self.refused("PrivateIpAddressLimitExceeded"):
            ec2.assign_private_ip_addresses(NetworkInterfaceId=eni, SecondaryPrivateIpAddressCount=1)
        address = granted["AssignedPrivateIpAddresses"][0]["PrivateIpAddress"]
        ec2.unassign_private_ip_addresses(NetworkInterfaceId=eni, PrivateIpAddresses=[address])
        with self.refused("InvalidParameterValue"):
            ec2.unassign_private_ip_addresses(NetworkInterfaceId=eni, PrivateIpAddresses=[address])

        seen = describe(eni)
        self.assertEqual((seen["Description"], seen["TagSet"]), ("<pods> & more", CLUSTER_TAG[0]["Tags"]))
        self.assertEqual((len(seen["PrivateIpAddresses"]), seen["Ipv4Prefixes"]), (8, prefixes))
        self.assertEqual((seen["Attachment"]["DeviceIndex"], seen["Attachment"]["DeleteOnTermination"]), (1, True))

        with self.refused("InvalidParameterValue"):
            ec2.delete_network_interface(NetworkInterfaceId=eni)
        ec2.detach_network_interface(AttachmentId=attachment)
        deadline = time.monotonic() + 60
        while describe(eni)["Status"] != "available" and time.monotonic() < deadline:
            time.sleep(0.2)
        ec2.delete_network_interface(NetworkInterfaceId=eni)
        with self.refused("InvalidNetworkInterfaceID.NotFound"):
            describe(eni)

    def test_an_attach_is_checked_against_the_instance(self) -> None:
        with self.refused("InvalidParameterCombination"):
            attach(create("elsewhere"), "xen", 1)
        with self.refused("InvalidInterface.IpAddressLimitExceeded"):
            attach(create(SecondaryPrivateIpAddressCount=6), "xen", 1)
        with self.refused("InvalidParameterValue"):
            attach(create(Ipv4PrefixCount=1), "xen", 1)
        attach(create(), "xen", 1)
        with self.refused("InvalidParameterValue"):
            attach(create(), "xen", 1)
        attach(create(), "xen", 2)
        with self.refused("AttachmentLimitExceeded"):
            attach(create(), "xen", 3)

    def test_a_subnet_reserves_five_addresses_and_runs_out(self) -> None:
        with self.refused("InvalidParameterValue"):
            create("tiny", Ipv4PrefixCount=1)
        eni = create("tiny", SecondaryPrivateIpAddressCount=10)
        held = {address["PrivateIpAddress"] for address in describe(eni)["PrivateIpAddresses"]}
        self.assertEqual(held, {f"10.0.64.{host}" for host in range(4, 15)})
        self.assertEqual(ec2.describe_subnets(SubnetIds=[subnet("tiny")])["Subnets"][0]["AvailableIpAddressCount"], 0)
        with self.refused("InsufficientFreeAddressesInSubnet"):
            ec2.assign_private_ip_addresses(NetworkInterfaceId=eni, SecondaryPrivateIpAddressCount=1)

    def test_a_client_token_makes_a_repeat_harmless(self) -> None:
        self.assertEqual(create(ClientToken="once"), create(ClientToken="once"))
        with self.refused("IdempotentParameterMismatch"):
            create(ClientToken="once", Description="another")

    def test_filtered_results_come_in_pages(self) -> None:
        made = {create(Description=f"paged-{number}") for number in range(12)}
        pages = ec2.get_paginator("describe_network_interfaces").paginate(
            Filters=[{"Name": "description", "Values": ["paged-*"]}, {"Name": "status", "Values": ["available"]}],
            PaginationConfig={"PageSize": 5},
        )
        found = [[eni["NetworkInterfaceId"] for eni in page["NetworkInterfaces"]] for page in pages]
        self.assertEqual(([len(page) for page in found], set(sum(found, []))), ([5, 5, 2], made))
        with self.refused("InvalidParameterValue"):
            ec2.describe_network_interfaces(Filters=[{"Name": "colour", "Values": ["red"]}])

    def test_a_type_with_several_cards_reports_each(self) -> None:
        info = ec2.describe_instance_types(InstanceTypes=["p5.48xlarge"])["InstanceTypes"][0]["NetworkInfo"]
        self.assertEqual((info["MaximumNetworkInterfaces"], info["Ipv4AddressesPerInterface"]), (64, 50))
        self.assertEqual([card["MaximumNetworkInterfaces"] for card in info["NetworkCards"]], [2] * 32)

    def test_what_the_policy_does_not_grant_is_refused(self) -> None:
        with self.refused("UnauthorizedOperation"):
            ec2.describe_vpcs()
        with self.refused("UnauthorizedOperation"):
            ec2.create_tags(Resources=[instance("node1")], Tags=[{"Key": "team", "Value": "web"}])
        with self.refused("DryRunOperation"):
            create(DryRun=True)


class ScopedPolicy(Case):
    def test_only_enis_with_the_clusters_tag_can_be_made_or_changed(self) -> None:
        with self.refused("UnauthorizedOperation"):
            create()
        attach(create(TagSpecifications=CLUSTER_TAG), "node1", 1)
        found = ec2.describe_network_interfaces(Filters=[{"Name": "description", "Values": ["foreign"]}])
        foreign = found["NetworkInterfaces"][0]["NetworkInterfaceId"]
        with self.refused("UnauthorizedOperation"):
            ec2.delete_network_interface(NetworkInterfaceId=foreign)
        with self.refused("UnauthorizedOperation"):
            ec2.create_tags(Resources=[foreign], Tags=[{"Key": "team", "Value": "web"}])
        with self.refused("UnauthorizedOperation"):
            ec2.create_tags(Resources=[foreign], Tags=CLUSTER_TAG[0]["Tags"])


if __name__ == "__main__":
    unittest.main()
