#!/bin/bash
# Stands in for aws-node's CNI plugin, and leaves what that leaves. Each line of the file `free`
# is an address and the routing table of its ENI.
set -eu
state=/var/run/aws-node
cat >/dev/null
case $CNI_COMMAND in
VERSION) exec echo '{"cniVersion": "0.4.0", "supportedVersions": ["0.4.0"]}' ;;
ADD) ;;
*) exit ;;
esac

exec 9>$state/lock
flock 9
read -r address table <$state/free
sed -i 1d $state/free
[[ $CNI_ARGS =~ K8S_POD_NAMESPACE=([^;]*) ]] && namespace=${BASH_REMATCH[1]}
[[ $CNI_ARGS =~ K8S_POD_NAME=([^;]*) ]] && name=${BASH_REMATCH[1]}
link=eni$(printf %s "$namespace.$name" | sha1sum | cut -c -11)

ip link add "$link" mtu 9001 up type veth peer "$CNI_IFNAME" mtu 9001 netns "$CNI_NETNS"
ip route add "$address" dev "$link"
ip rule add priority 512 to "$address" table main
[ "$table" = main ] || ip rule add priority 1536 from "$address" table "$table"
nsenter --net="$CNI_NETNS" ip -batch - <<END
link set $CNI_IFNAME up
address add $address/32 dev $CNI_IFNAME
route add 169.254.1.1 dev $CNI_IFNAME
route add default via 169.254.1.1
neighbour add 169.254.1.1 lladdr $(cat "/sys/class/net/$link/address") dev $CNI_IFNAME
END

cat >>$state/entries <<END
{"networkName": "aws-cni", "containerID": "$CNI_CONTAINERID", "ifName": "$CNI_IFNAME", "ipv4": "$address", "allocationTimestamp": $(date +%s%N), "metadata": {"k8sPodNamespace": "$namespace", "k8sPodName": "$name"}}
END
echo "{\"version\": \"vpc-cni-ipam/1\", \"allocations\": [$(paste -sd , $state/entries)]}" >$state/ipam.json
cat <<END
{"cniVersion": "0.4.0", "interfaces": [{"name": "$link"}, {"name": "$CNI_IFNAME", "sandbox": "$CNI_NETNS"}],
 "ips": [{"version": "4", "address": "$address/32", "interface": 1}]}
END
