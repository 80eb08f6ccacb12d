#!/bin/bash
# Runs inside the Debian guest of `cargo xtask integrations guest`, and tries the package and the container image on NGINX.
# On Linux 6.1 everything is as Debian ships it. On a later kernel, the service and the container get no CAP_SYS_ADMIN.
# shellcheck disable=SC2317 # The functions are called through `check`.
[ "$(hostname)" = guest ] || { echo "This changes the whole system, so it runs only in the guest." >&2; exit 2; }
exec >/dev/ttyS0 2>&1
set -fu
release=$(uname -r)

# Takes a description and a command, which has three minutes to succeed.
check() {
    local deadline=$((SECONDS + 180))
    until "${@:2}" >/tmp/said 2>&1; do
        if [ $SECONDS -gt $deadline ]; then
            echo "$release FAILED $1"
            tail -n 20 /tmp/said
            journalctl --no-pager -n 20 -u cachelens
            podman logs --tail 20 agent
            echo "guest status 1"
            exit 1
        fi
        sleep 2
    done
    echo "$release ok     $1"
}

# Takes a pattern, and perhaps a command that enters the agent's network namespace.
has_metric() { "${@:2}" curl -s http://127.0.0.1:9464/metrics | grep -E "^cachelens_$1"; }
counts_requests() { has_metric 'requests_total.route="/". [1-9]' "$@"; }
agent_pid() { systemctl show -P MainPID cachelens; }
is_stopped() { [ "$(agent_pid)" = 0 ] && ! systemctl is-failed cachelens; }
has_restarted() { ! is_stopped && [ "$(agent_pid)" != "$1" ]; }
has_no_file() { ! find /etc /lib/ /usr /var/lib -xdev -name '*cachelens*' | grep .; }

# Whether a folder's recordings are whole, with requests and with named stacks through NGINX and the kernel.
has_recorded() {
    /mnt/image/cachelens report --json "$1" >/tmp/report.json &&
        jq -e '.recordings | all(.damage == null and .proxy == "nginx") and any(.routes[]?.requests > 0)' /tmp/report.json &&
        /mnt/image/cachelens flamegraph "$1" -o /tmp/stacks.folded &&
        grep -q 'ngx_process_events_and_timers;.*do_syscall_64' /tmp/stacks.folded
}

try_package() {
    check "NGINX starts" systemctl start nginx
    check "the package installs" dpkg -i /mnt/cachelens.deb
    check "it starts nothing" is_stopped
    check "the service starts" systemctl enable --now cachelens
    check "it counts requests" counts_requests
    sleep 20
    echo "# A change of the operator's." >>/etc/default/cachelens
    before=$(agent_pid)
    check "the package upgrades" dpkg -i /mnt/cachelens.deb
    check "the agent restarts" has_restarted "$before"
    check "it counts requests again" counts_requests
    check "the settings are kept" grep -q operator /etc/default/cachelens
    check "the package is removed" dpkg -r cachelens
    check "the agent has stopped" is_stopped
    check "its recordings are kept, and whole" has_recorded /var/lib/cachelens/
    check "the package is purged" dpkg -P cachelens
    rm -rf /etc/systemd/system/cachelens.service.d
    check "nothing is left" has_no_file
    systemctl stop nginx
}

# Takes the words after `podman run`. NGINX runs in a container of the guest's own files, with the link that a kubelet makes.
try_image() {
    check "D-Bus starts, for crun" systemctl start dbus
    check "the image builds" podman build -t localhost/cachelens /mnt/image
    mkdir -p /srv/root /var/log/containers
    mount --bind / /srv/root
    id=$(podman run -d --network=host --rootfs /srv/root /usr/sbin/nginx -g 'daemon off;')
    ln -s /var/log/pods/absent "/var/log/containers/proxy-1_edge_nginx-$id.log"
    check "the container starts" podman run -d --replace --name=agent "$@"
    enter=(nsenter -n -t "$(podman inspect -f '{{.State.Pid}}' agent)")
    check "it counts requests" counts_requests "${enter[@]}"
    check "it names the pod" has_metric "target_container_info.*proxy-1.*$id" "${enter[@]}"
    sleep 20
    check "it stops" podman stop -t 60 agent
    check "its recording is whole" has_recorded "$(podman volume inspect -f '{{.Mountpoint}}' recordings)"
    check "it has the pod and the node" \
        jq -e '.recordings[0] | .containers[0].kubernetes.pod == "proxy-1" and .host.name == "node7"' /tmp/report.json
}

words=$(cat /mnt/podman-words)
if [[ $release != 6.1.* ]]; then
    sysctl -q kernel.perf_event_paranoid=2
    mkdir -p /etc/systemd/system/cachelens.service.d
    printf '[Service]\nCapabilityBoundingSet=~CAP_SYS_ADMIN\n' >/etc/systemd/system/cachelens.service.d/less.conf
    # Podman's default profile allows these two calls only with CAP_SYS_ADMIN.
    jq '(.syscalls[].names -= ["bpf", "perf_event_open"]) | .syscalls += [{names: ["bpf", "perf_event_open"], action: "SCMP_ACT_ALLOW"}]' \
        /usr/share/containers/seccomp.json >/tmp/seccomp.json
    words=${words/--cap-add=SYS_ADMIN/--security-opt=no-new-privileges --security-opt=seccomp=/tmp/seccomp.json}
fi
systemd-run --quiet -p CPUQuota=15% -p Restart=always -p RestartSec=2 -p RuntimeMaxSec=600 wrk -t1 -c1 -d600 http://127.0.0.1/
try_package
# shellcheck disable=SC2086 # The words are meant to be split.
try_image $words
echo "guest status 0"
