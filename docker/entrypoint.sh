#!/bin/bash
# Runs the container's command. Two are its own: `keygen` fills /keys, and `worker` serves ssh.
set -euo pipefail

KEYS=/keys
STATE=/var/lib/hvdtrain/ssh

fail() {
    echo "Error: $*" >&2
    exit 2
}

name_user() {
    if ! id --user --name &>/dev/null; then
        echo "trainer:*:$UID:1000::/home/trainer:/bin/bash" >/var/lib/extrausers/passwd
    fi
}

make_keys() {
    [[ -w $KEYS ]] || fail "User $UID cannot write to $KEYS. Give --user the folder's owner."
    for key in host_key user_key; do
        [[ -e $KEYS/$key ]] || ssh-keygen -q -t ed25519 -N '' -C hvdtrain -f "$KEYS/$key"
    done
}

# Keys are copied because ssh refuses one whose mode is loose, and a mount may have any mode.
install_keys() {
    install -d -m 700 "$STATE"
    for key in host_key user_key; do
        [[ -f $KEYS/$key && -r $KEYS/$key ]] ||
            fail "User $UID cannot read $KEYS/$key on $HOSTNAME. Mount a folder at $KEYS that" \
                "holds host_key and user_key; this image's command 'keygen' makes them."
        install -m 600 "$KEYS/$key" "$STATE/$key"
        ssh-keygen -y -P '' -f "$STATE/$key" >"$STATE/$key.pub" ||
            fail "$KEYS/$key on $HOSTNAME is not a private key without a passphrase." \
                "Replace it; this image's command 'keygen' makes one."
    done
    echo "* $(<"$STATE/host_key.pub")" >"$STATE/known_hosts"
}

serve() {
    local port=${HVDTRAIN_SSH_PORT:-2222}
    [[ $port =~ ^[1-9][0-9]{3,4}$ && $port -ge 1024 && $port -le 65535 ]] ||
        fail "HVDTRAIN_SSH_PORT is '$port'. Without root it must be from 1024 to 65535."
    [[ $(id --user --name 2>/dev/null) == trainer ]] ||
        fail "A worker cannot run as the system's user $UID. Give --user an id of 500 or more."
    install_keys
    install -m 600 <(echo "Port $port") "$STATE/port"
    # sshd clears the environment, and ranks need the container's: PATH, CUDA's and the user's.
    (unset OLDPWD PWD SHLVL TERM && export -p) >"$STATE/environment"
    exec /usr/sbin/sshd -D -e -p "$port"
}

name_user
case ${1:-} in
keygen) make_keys ;;
worker) serve ;;
*) exec "$@" ;;
esac
