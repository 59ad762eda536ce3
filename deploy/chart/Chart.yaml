apiVersion: v2
name: podlane
description: Kubernetes pod networking for AWS, with VPC addresses and an eBPF datapath
type: application
version: 0.2.0
appVersion: 0.2.0
# The admission policy needs the node's name in service account tokens.
kubeVersion: ">=1.30.0-0"
keywords: [cni, aws, ebpf]
