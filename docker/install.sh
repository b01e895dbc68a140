#!/bin/sh
# The steps of both images, on Debian or Ubuntu. DEVICE is cuda or cpu.
set -eu

VENV=/opt/hvdtrain
export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export PIP_FIND_LINKS=/wheels HVDTRAIN_CACHE=/var/cache/hvdtrain

fail() {
    echo "Error: $*" >&2
    exit 2
}

install_packages() {
    apt-get update
    apt-get install --yes --no-install-recommends "$@"
    apt-get clean
    rm -rf /var/lib/apt/lists/*
}

install_torch() {
    python3 -m venv "$VENV"
    # Not under the constraints: PyTorch's own indexes hold few versions of other packages.
    "$VENV/bin/pip" install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
        "$(grep '^torch==' /source/constraints.txt)"
    cuda=$("$VENV/bin/python" -W ignore -c 'import torch; print(torch.version.cuda or "")')
    if [ "$DEVICE" = cpu ] && [ -n "$cuda" ]; then
        echo "Warning: pip chose a CUDA build of torch, which adds gigabytes to the CPU image." \
            "Set TORCH_INDEX to PyTorch's CPU index; see docs/docker.md." >&2
    fi
}

install_hvdtrain() {
    "$VENV/bin/pip" install --constraint /source/constraints.txt /source
    # A build sees no GPU, so NCCL must be asked for.
    if [ "$DEVICE" = cuda ]; then nccl=--nccl; else nccl=--no-nccl; fi
    "$VENV/bin/hvdtrain" setup "$nccl"
}

install_runtime() {
    set -- ca-certificates libnss-extrausers openssh-client openssh-server python3 tini
    if [ "$DEVICE" = cuda ]; then
        # Without these NCCL passes over InfiniBand in silence, and uses TCP.
        set -- "$@" ibverbs-providers libibverbs1
    fi
    install_packages "$@"
    # The package makes host keys. They must go in the same layer, or the image would keep them.
    rm -f /etc/ssh/ssh_host_*
    add_user
}

# ssh needs a name for its user id, which is known only at run time. So the entrypoint rewrites
# this account. extrausers ignores ids under 500, so the writable file cannot make anyone root.
add_user() {
    if id ubuntu >/dev/null 2>&1; then userdel --remove ubuntu; fi
    sed -i 's/^passwd:.*/& extrausers/' /etc/nsswitch.conf
    groupadd --gid 1000 trainer
    echo 'trainer:*:1000:1000::/home/trainer:/bin/bash' >/var/lib/extrausers/passwd
    chmod 666 /var/lib/extrausers/passwd
    install -d -m 1777 /home/trainer /keys /var/lib/hvdtrain /workspace
}

case "${DEVICE:-}" in
cuda | cpu) ;;
*) fail "DEVICE is '${DEVICE:-}'. Build with --build-arg DEVICE=cuda or DEVICE=cpu." ;;
esac

case "${1:-}" in
compilers) install_packages ca-certificates g++ make openssh-client python3-dev python3-venv ;;
torch) install_torch ;;
hvdtrain) install_hvdtrain ;;
runtime) install_runtime ;;
*) fail "'${1:-}' is not a step. Name one of: compilers, torch, hvdtrain, runtime." ;;
esac
