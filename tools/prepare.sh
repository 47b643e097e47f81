# shellcheck shell=bash
# Sourced by tools/demo and tools/test: the set-up that they share.

# prepare demo|test REQUIREMENT...
# Install the missing system packages, and the requirements in a virtual environment, $venv.
prepare() {
    local use=$1 python=/usr/bin/python3 stamp
    shift
    if ((EUID)); then
        echo "tools/$use needs root, to install packages and to create private namespaces:" \
             "run 'sudo tools/$use'" >&2
        exit 2
    fi
    cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
    umask 022
    export PATH=$PATH:/usr/sbin:/sbin
    trap return_files EXIT
    tools/install-packages "$use"

    # The system's interpreter is one that the agent's unprivileged processes can read too.
    is_recent "$python" || python=python3
    if ! is_recent "$python"; then
        echo "tools/$use needs Python 3.10 or later" >&2
        exit 2
    fi
    venv=$PWD/.tox/.$use
    stamp=$({ "$python" -VV; echo "$venv" "$@"; cat setup.cfg; } | sha256sum)
    if [[ $(cat "$venv/stamp" 2>/dev/null) != "$stamp" ]]; then
        echo "Creating a virtual environment in .tox/.$use"
        "$python" -m venv --clear "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
        echo "$stamp" >"$venv/stamp"
    fi
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
}

# What root has built in someone's checkout becomes theirs, so that they can delete it.
return_files() {
    [[ -O . ]] || find . -xdev -user root \
        \( -path './.*_cache*' -o -path './.tox*' -o -path './.hypothesis*' \
           -o -path '*.egg-info*' -o -path '*/__pycache__*' \) \
        -exec chown --no-dereference --reference=. {} +
}
