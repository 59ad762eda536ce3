#!/bin/bash
# Calls CNI plugins for a range of sandboxes as a runtime would, and prints microseconds: for each
# call if they are made `apart`, and for all if `together`. It runs on the node, so that entering
# the node is no part of the time.
set -eu
plugins=$1 manner=$2 first=$4 last=$5
export CNI_COMMAND=$3 CNI_PATH=$6 CNI_IFNAME=eth0
network='"cniVersion": "1.0.0", "name": "bench"'
ipam='"ipam": {"type": "host-local", "subnet": "192.168.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}'

podlane() {
    /opt/cni/bin/podlane-cni <<<"{$network, \"type\": \"podlane-cni\"}"
}

plugins() {
    local ptp="{$network, \"type\": \"ptp\", \"mtu\": 9001, $ipam}" result
    if [ "$CNI_COMMAND" = ADD ]; then
        result=$("$CNI_PATH/ptp" <<<"$ptp")
        "$CNI_PATH/portmap" <<<"{$network, \"type\": \"portmap\", \"prevResult\": $result}"
    else
        "$CNI_PATH/portmap" <<<"{$network, \"type\": \"portmap\"}"
        "$CNI_PATH/ptp" <<<"$ptp"
    fi
}

call() {
    export CNI_CONTAINERID=sandbox$1 CNI_NETNS=/run/netns/sandbox$1
    export CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=pod$1"
    case $plugins in
    podlane) podlane >&2 ;;
    *) plugins >&2 ;;
    esac
}

calls=()
start=${EPOCHREALTIME/./}
for ((number = first; number <= last; number++)); do
    if [ "$manner" = together ]; then
        call "$number" &
        calls+=($!)
    else
        start=${EPOCHREALTIME/./}
        call "$number"
        echo $((${EPOCHREALTIME/./} - start))
    fi
done
for pid in "${calls[@]}"; do
    wait "$pid"
done
[ "$manner" = apart ] || echo $((${EPOCHREALTIME/./} - start))
