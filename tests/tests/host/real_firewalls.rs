//! Debian's firewalld and ufw, each on a podlane node and on a node with aws-node's rules.

use podlane_tests::{Family, Result, tools};

use crate::differential::compare;
use crate::pair::{Pair, check};

/// Makes the unpacked packages part of both nodes' own file systems.
fn pair_with_packages() -> Result<Pair> {
    let pair = Pair::with_second_enis(Family::V4)?;
    pair.sh(&format!(
        "packages='{}'
        mkdir -p /run/usr/lib /run/dbus
        for folder in usr/.:/run/usr lib/.:/run/usr/lib etc/.:/etc; do
            [ ! -e \"$packages/${{folder%:*}}\" ] || cp -a \"$packages/${{folder%:*}}\" ${{folder#*:}}
        done
        mount -t overlay -o lowerdir=/run/usr:/usr overlay /usr",
        tools::folder().join("firewalls").display()
    ))?;
    Ok(pair)
}

/// The pods' links are trusted, as guides to Kubernetes with firewalld advise. The system bus is the node's own.
/// firewalld empties iptables as it starts, and aws-node would write its rules again.
const FIREWALLD: &str = r#"
    cat >/run/bus.conf <<END
<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context="default">
<allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
</policy></busconfig>
END
    dbus-daemon --config-file=/run/bus.conf --fork >/dev/null 2>&1
    mkdir -p /etc/firewalld/zones
    echo '<zone target="ACCEPT"><interface name="eni+"/></zone>' >/etc/firewalld/zones/trusted.xml
    iptables-save >/run/rules
    setsid --fork firewalld --nofork --nopid >/run/firewalld.log 2>&1
    for _ in $(seq 240); do ! firewall-cmd --state >/dev/null 2>&1 || exec iptables-restore </run/rules; sleep 0.5; done
    cat /run/firewalld.log >&2; exit 1"#;

#[test]
fn firewalld_treats_both_nodes_alike() -> Result<()> {
    let pair = pair_with_packages()?;
    compare(&pair, || pair.sh(FIREWALLD))?;
    let expected = [
        ("peer > node:8080", "server saw peer"),
        ("peer > server", "unreachable"),
        ("second > peer", "peer saw node"),
    ];
    check(&pair.ours, &expected.each_ref())
}

/// The first lines do what the package's installation would.
const UFW: &str = "
    cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
    chmod 640 /etc/ufw/*.rules
    ufw route allow from $SECOND
    ufw route allow to $SERVER port 7 proto tcp
    ufw --force enable";

#[test]
fn ufw_treats_both_nodes_alike() -> Result<()> {
    let pair = pair_with_packages()?;
    compare(&pair, || pair.sh(UFW))?;
    let expected = [("client > peer", "dropped"), ("second > peer", "peer saw node")];
    check(&pair.ours, &expected.each_ref())
}
