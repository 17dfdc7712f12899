#!/bin/bash
# One rank for each GPU:  launch/torchrun-one-node.sh exp.yaml [KEY=VALUE ...]
# The same as launcher.processes=auto, for those who want torchrun's own options.
exec torchrun --nproc-per-node="${PROCESSES:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    -m regkit run "$@"
