#!/bin/bash
# On each node, with NODE_RANK counting from 0 and --out on a shared file system:
#   HEAD=node0 NODES=2 NODE_RANK=1 launch/torchrun-nodes.sh exp.yaml --out /shared/run
exec torchrun --nnodes="${NODES:?}" --node-rank="${NODE_RANK:?}" \
    --master-addr="${HEAD:?}" --master-port="${PORT:-29500}" \
    --nproc-per-node="${PROCESSES:-gpu}" --max-restarts=3 \
    -m regkit run "$@"
