#!/usr/bin/env bash
# Runs a command with no network but loopback, where the system allows that. Download first.
# Usage: loopback.sh COMMAND [ARG ...]
set -euo pipefail
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0 DO_NOT_TRACK=1

# What `ip link set lo up` does (SIOCSIFFLAGS, IFF_UP), since slim images lack iproute2.
lo_up='import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'
for flags in "--net" "--user --map-root-user --net"; do
  if unshare $flags python3 -c "$lo_up" 2>/dev/null; then
    exec unshare $flags bash -c 'python3 -c "$0" && exec "$@"' "$lo_up" "$@"
  fi
done
echo "Warning: this system gives no network namespace, so the command runs with the network as it is." >&2
exec "$@"
