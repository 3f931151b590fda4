#!/bin/sh
# Builds .venv with the locked dependencies, meshd itself and a nats-server.
# Needs root only when the machine has no Python at all.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Unpacks a Debian package under $work/root. The private package lists are what avoids root.
unpack() {
    set -- "$1" -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" \
        -o "APT::Sandbox::User=$(id -un)"
    package=$1
    shift
    if ! command -v apt-get >/dev/null; then
        echo "setup: install $package with this system's package manager, then try again" >&2
        exit 1
    fi
    if [ ! -d "$work/lists" ]; then
        mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
        apt-get "$@" update
    fi
    (cd "$work" && apt-get "$@" download "$package" && dpkg -x "$package"_*.deb root)
}

if ! command -v "$python" >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo apt-get install -y -qq --no-install-recommends python3 ca-certificates
fi

if "$python" -c 'import ensurepip' 2>/dev/null; then
    "$python" -m venv .venv
else
    # Debian ships ensurepip apart from Python; pip can install itself from its own wheel.
    "$python" -m venv --without-pip .venv
    unpack python3-pip-whl
    wheel=$(echo "$work"/root/usr/share/python-wheels/pip-*.whl)
    .venv/bin/python "$wheel/pip" install --quiet --no-index "$wheel"
fi
.venv/bin/python -m pip install --quiet --no-deps --no-compile --requirement requirements.lock
.venv/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
# On every core, unlike pip. Without it, each command may compile the sources anew.
.venv/bin/python -m compileall -qq -j0 .venv/lib daemon protocol

if ! PATH="$PATH:/usr/sbin:.venv/bin" command -v "${NATS_SERVER_BIN:-nats-server}" >/dev/null; then
    unpack nats-server
    cp "$work/root/usr/sbin/nats-server" .venv/bin/
fi

# Tests compare command lines with GNU parallel, where it can be had.
if ! PATH="$PATH:.venv/bin" command -v parallel >/dev/null && command -v apt-get >/dev/null; then
    unpack parallel
    cp "$work/root/usr/bin/parallel" .venv/bin/
fi

# The example client is tested where there is a Node to run it.
if command -v npm >/dev/null; then
    npm install --silent --no-package-lock --no-audit --no-fund --prefix examples/node
fi
