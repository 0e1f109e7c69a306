#!/usr/bin/env bash
# Usage: scripts/setup.sh demo|dev|bench
# Installs missing system packages where there is apt, then vkcompute with that extra into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
extra=$1
python=${PYTHON:-python3}

is_installed() {
    dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | grep -x installed >/dev/null
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_system_packages() {
    local missing=() package
    local wanted=(libvulkan1 mesa-vulkan-drivers glslang-tools vulkan-validationlayers)
    [ "$extra" != dev ] || wanted+=(git spirv-tools spirv-cross)
    for package in "${wanted[@]}"; do
        is_installed "$package" || missing+=("$package")
    done
    "$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3 python3-venv)
    [ ${#missing[@]} != 0 ] || return 0

    echo "Installing with apt: ${missing[*]}"
    as_root apt-get update -qq || true # One unreachable source need not stop the install.
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null ||
        echo "They could not be installed. To do it yourself: sudo apt install ${missing[*]}"
}

install_python_packages() {
    local stamp=.venv/.installed-$extra
    [ ! "$stamp" -nt pyproject.toml ] || return 0
    echo "Installing vkcompute[$extra] into .venv"
    [ -x .venv/bin/pip ] || "$python" -m venv .venv
    .venv/bin/python -m pip install --quiet --no-compile --editable ".[$extra]"
    touch "$stamp"
}

if command -v apt-get >/dev/null; then
    install_system_packages
fi
install_python_packages
