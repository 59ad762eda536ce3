#!/busybox sh
# shellcheck shell=dash
# PID 1 of the virtual machine. It takes the host's files, read-only, as its root, and runs /job.
set -e
for module in /modules/*; do
    /busybox insmod "$module"
done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
for mount in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do
    /busybox mount -t "${mount%:*}" none "/host/${mount#*:}"
done
/busybox cp /job /modprobe /host/run
/busybox ln -s /proc/self/fd /host/dev/fd
echo /run/modprobe >/host/proc/sys/kernel/modprobe
exec /busybox switch_root /host /run/job
