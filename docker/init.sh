#!/bin/sh
# Write docker/.env with new random keys, readable by you alone.
set -eu
cd "$(dirname "$0")"
if [ -e .env ]; then
    echo "$PWD/.env exists. Edit it, or delete it to get new keys." >&2
    exit 1
fi

secret() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

umask 077
cat >.env <<EOF
# docs/deployment.md lists what else can be set here. The last line for a name wins.
STEERLINE_API_KEY=$(secret)
STEERLINE_ADMIN_KEY=$(secret)
GRAFANA_PASSWORD=$(secret)
TOOLS_USER=$(id -u):$(id -g)
EOF
echo "Wrote $PWD/.env"
