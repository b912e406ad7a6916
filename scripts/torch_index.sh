#!/usr/bin/env bash
# Prints the package index with the build of torch for this machine, or nothing if that is PyPI's, which has CUDA.
# Usage: torch_index.sh [FOLDER OF PCI DEVICES]     WINDLASS_TORCH=xpu, cpu or default decides instead.
set -euo pipefail
build=${WINDLASS_TORCH:-}
if [[ -z $build ]]; then
  build=default
  for device in "${1:-/sys/bus/pci/devices}"/*; do
    [[ -r $device/class && $(<"$device/class") == 0x03* ]] || continue # display controllers, with a screen or not
    [[ $device != */0000:00:02.0 ]] || continue # Intel's integrated graphics, most of which torch cannot use
    case $(<"$device/vendor") in
      0x8086) build=xpu ;;
      0x10de) build=default && break ;; # NVIDIA
    esac
  done
fi
case $build in
  xpu | cpu) echo "https://download.pytorch.org/whl/$build" ;;
  default) ;;
  *) echo "Error: WINDLASS_TORCH=$build is not xpu, cpu or default." >&2 && exit 2 ;;
esac
