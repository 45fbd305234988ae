#!/bin/sh
# Makes sure that there is a Redis server on PATH or in .venv. Run from the repository's root.
have() { command -v "$1" >/dev/null 2>&1; }

if have redis-server || have valkey-server || [ -x .venv/redis/bin/redis-server ]; then
    exit 0
fi

log=.venv/redis-install.log
: >"$log"
for conda in micromamba conda; do
    if have "$conda"; then
        echo "Installing conda-forge's redis-server into .venv/redis."
        "$conda" create --yes --prefix "$PWD/.venv/redis" --override-channels \
            --channel conda-forge redis-server >>"$log" 2>&1 && exit 0
    fi
done
if have apt-get && [ "$(id -u)" = 0 ]; then
    echo "Installing Debian's redis-server."
    export DEBIAN_FRONTEND=noninteractive
    { apt-get update && apt-get install --yes redis-server; } >>"$log" 2>&1 && exit 0
fi

tail -n 5 "$log" >&2
echo "There is no Redis server, and none could be installed." >&2
echo "Install one with: sudo apt-get install redis-server" >&2
exit 1
