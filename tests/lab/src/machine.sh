#!/bin/bash
# PID 1 of a lab machine. It prints its process id as the outside knows it, then reaps orphans
# until its standard input closes. Its exit ends every process and namespace of the machine.
set -eu
name=$1 role=$2 lab_dir=$3 bin_dir=$4

read -r outer_pid _ </proc/self/stat
mount -t proc proc /proc
echo "$name" >/proc/sys/kernel/hostname
mount -t sysfs sysfs /sys
ip link set lo up

# Mounts the folder that is open as descriptor $1 at $2.
keep() {
    mkdir -p "$2"
    mount --no-canonicalize --bind "/proc/$$/fd/$1" "$2"
}

if [ "$role" = node ]; then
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

echo "$outer_pid"
exec -a init bash -c 'read -r _' >/dev/null 2>&1
