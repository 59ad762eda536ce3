#!/bin/bash
# PID 1 of a lab machine. It prints its process id as the outside knows it, then reaps orphans
# until its standard input closes. Its exit ends every process and namespace of the machine.
# A node is given folders, and gets files of its own. A Kubernetes node is also given a cgroup.
set -eu
name=$1 lab_dir=${2-} bin_dir=${3-} cgroup=${4-}

read -r outer_pid _ </proc/self/stat
if [ -n "$cgroup" ]; then
    echo $$ >"$cgroup/cgroup.procs"
fi
mount -t proc proc /proc
echo "$name" >/proc/sys/kernel/hostname
# The new sysfs is prepared aside, while the old one still shows the cgroup.
mount -t sysfs sysfs /mnt
if [ -n "$cgroup" ]; then
    mount --bind "$cgroup" /mnt/fs/cgroup
fi
umount --lazy /sys
mount --move /mnt /sys
ip link set lo up

# Mounts the folder that is open as descriptor $1 at $2.
keep() {
    mkdir -p "$2"
    mount --no-canonicalize --bind "/proc/$$/fd/$1" "$2"
}

if [ -n "$lab_dir" ]; then
    exec 3<"$lab_dir" 4<"$bin_dir"
    for folder in /run /opt /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs "$folder"
    done
    mkdir -p /run/etc/upper /run/etc/work /run/netns /opt/cni/bin
    keep 3 "$lab_dir"
    keep 4 /run/bin
    exec 3<&- 4<&-
    mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc
    mount --make-rshared /
    rm -rf /etc/cni /etc/kubernetes

    echo 0 >/proc/sys/net/ipv4/ip_forward
    echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
    echo 1 >/proc/sys/net/ipv4/conf/default/rp_filter
fi

if [ -n "$cgroup" ]; then
    # kubelet and kube-proxy write settings that belong to the whole machine. They get stand-ins
    # for those they insist on, and the rest is read-only.
    for folder in /proc/sys/vm /proc/sys/kernel /proc/sys/fs /sys/module; do
        mount --bind -o ro "$folder" "$folder"
    done
    for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
        stand_in=/run/etc/${setting##*/}
        echo 0 >"$stand_in"
        mount --bind "$stand_in" "/proc/sys/$setting"
    done
fi

exec unshare --cgroup bash -c "echo $outer_pid; exec -a init bash -c 'read -r _' >/dev/null 2>&1"
