"""An account in moto with one instance, and what else an agent needs to run against it.

moto has no IMDS and plugs nothing in, so this serves the instance's metadata and makes its primary link.
It runs in a lab node's namespaces, and listens on their loopback address. /enis gives boto3's view.
"""

import json
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

import boto3
from moto.server import ThreadedMotoServer

EC2_PORT, IMDS_PORT = 5000, 5001
REGION, RANGE, SUBNET = "us-west-2", "10.9.0.0/16", "10.9.0.0/20"

ThreadedMotoServer(ip_address="127.0.0.1", port=EC2_PORT, verbose=False).start()
ec2 = boto3.client(
    "ec2", REGION, endpoint_url=f"http://127.0.0.1:{EC2_PORT}", aws_access_key_id="a", aws_secret_access_key="b"
)
vpc = ec2.create_vpc(CidrBlock=RANGE)["Vpc"]["VpcId"]
subnet = ec2.create_subnet(VpcId=vpc, CidrBlock=SUBNET, AvailabilityZone=f"{REGION}a")["Subnet"]["SubnetId"]
instance = ec2.run_instances(ImageId="ami-1", InstanceType="t3.small", SubnetId=subnet, MinCount=1, MaxCount=1)
instance_id = instance["Instances"][0]["InstanceId"]
ec2.create_tags(Resources=[instance_id], Tags=[{"Key": "team", "Value": "R&D"}])
[primary] = ec2.describe_network_interfaces()["NetworkInterfaces"]
mac, address = primary["MacAddress"], primary["PrivateIpAddress"]

subprocess.run(["ip", "link", "add", "moto0", "up", "address", mac, "type", "veth"], check=True)
subprocess.run(["ip", "address", "add", f"{address}/20", "dev", "moto0"], check=True)

METADATA = {
    "instance-id": instance_id,
    "instance-type": "t3.small",
    "availability-zone": f"{REGION}a",
    "region": REGION,
    "mac": mac,
    "local-ipv4": address,
    "interface-id": primary["NetworkInterfaceId"],
    "subnet-id": subnet,
    "subnet-ipv4-cidr-block": SUBNET,
    "vpc-id": vpc,
    "vpc-ipv4-cidr-blocks": RANGE,
}


class Metadata(BaseHTTPRequestHandler):
    def do_PUT(self) -> None:
        self.reply("token")

    def do_GET(self) -> None:
        if self.path == "/enis":
            self.reply(json.dumps(ec2.describe_network_interfaces()["NetworkInterfaces"], default=str))
        elif value := METADATA.get(self.path.rsplit("/", 1)[1]):
            self.reply(value)
        else:
            self.send_error(404)

    def reply(self, text: str) -> None:
        self.send_response(200)
        self.send_header("X-aws-ec2-metadata-token-ttl-seconds", "21600")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


HTTPServer(("127.0.0.1", IMDS_PORT), Metadata).serve_forever()
