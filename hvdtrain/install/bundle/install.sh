#!/bin/sh
# Installs hvdtrain with no package index, in a new environment that sees the packages of the
# Python that has torch. That one is not changed.
#
#     [PYTHON=python3] [VENV=DIR] sh install.sh [FLAGS OF hvdtrain setup]
set -eu

bundle=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
venv=${VENV:-$bundle/venv}

fail() {
    echo "Error: $*" >&2
    exit 2
}

wanted="@HOST@"
found=$("$python" -c 'import platform as p
print(*p.python_version_tuple()[:2], sep=".", end=" on " + p.machine())') ||
    fail "$python does not run. Name the Python that has torch: PYTHON=PATH sh $0"
[ "$found" = "$wanted" ] ||
    fail "This bundle is for Python $wanted, but $python is $found." \
        "Name another in PYTHON, or make the bundle again with --python and --machine."
"$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' ||
    fail "$python has no torch. Name the Python that has it: PYTHON=PATH sh $0"

# --system-site-packages would skip that Python's packages if it is a virtual environment itself.
layers=$("$python" -c 'import site, sys
own = [*site.getsitepackages(), site.getusersitepackages()]
for folder in sys.path:
    if folder in own:
        print("import site; site.addsitedir(%a)" % folder)')
tools=$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
case $(realpath -m "$venv") in
*" "*) fail "MPI cannot work in $venv, whose path has a space." \
    "Name another folder: VENV=DIR sh $0" ;;
esac
if [ -e "$venv" ] && [ ! -e "$venv/hvdtrain-bundle" ] && [ -n "$(ls -A "$venv")" ]; then
    fail "$venv exists, and no bundle made it. Name a new folder: VENV=DIR sh $0"
fi
{ mkdir -p "$venv" && touch "$venv/hvdtrain-bundle" && "$python" -m venv --without-pip "$venv"; } ||
    fail "No environment can be made in $venv. Name another folder: VENV=DIR sh $0"
venv=$(cd "$venv" && pwd)
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
printf '%s\n' "$layers" >"$packages/host-packages.pth"

export PIP_NO_INDEX=1 PIP_CONFIG_FILE=/dev/null PIP_DISABLE_PIP_VERSION_CHECK=1
export PIP_ROOT_USER_ACTION=ignore
unset PIP_CONSTRAINT PIP_USER PIP_TARGET PIP_PREFIX
pip() {
    for wheel in "$bundle"/wheels/pip-*.whl; do
        if [ -e "$wheel" ]; then
            PYTHONPATH=$wheel "$venv/bin/python" -m pip "$@"
        else
            "$venv/bin/python" -m pip "$@"
        fi
    done
}
pip install --quiet --no-deps --pre --requirement "$bundle/expected.txt" ||
    fail "$python lacks a package that its list had. Make the list and the bundle again."
echo "Installing the bundle's wheels in $venv"
pip install --quiet --no-deps --no-warn-script-location --ignore-installed "$bundle"/wheels/*.whl

# Horovod's source is found there. As a URL, since pip splits this variable at spaces.
PIP_FIND_LINKS=$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$bundle")
export PIP_FIND_LINKS PATH="$venv/bin:$tools:$PATH"
"$venv/bin/python" -m hvdtrain setup "$@"
printf 'Next:\n  . "%s/bin/activate"\n  hvdtrain selftest\n' "$venv"
