#!/bin/sh
# Runs runc without resource limits. A node's cgroup has no controllers, and containerd 2 has no
# setting to leave them alone. In the bundle's config.json, the rules for devices come first among
# the resources and are kept, and the cgroup's path follows the resources.
set -eu
previous=
for argument; do
    if [ "$previous" = --bundle ]; then
        sed -E -i 's/("resources":\{"devices":\[[^]]*\]).*(\},"cgroupsPath")/\1\2/' "$argument/config.json"
    fi
    previous=$argument
done
exec runc "$@"
