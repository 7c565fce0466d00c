#!/usr/bin/env bash
# Trains on this machine, with one trainer rank for each of RANKS devices (default 1).
#   RANKS=4 scripts/train/local.sh configs/gsm8k.yaml [key=value ...]
set -euo pipefail
bin="$(dirname "$0")/../../.venv/bin"
if [ "${RANKS:-1}" = 1 ]; then
  exec "$bin/open-rl" train "$@"
fi
# After a signal, torchrun gives its ranks 30 seconds: too few to finish a step and save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}"
exec "$bin/torchrun" --standalone --local-addr 127.0.0.1 --nproc-per-node "$RANKS" -m open_rl train "$@"
