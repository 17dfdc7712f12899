#!/bin/bash
# On a TPU VM that has regkit[xla] and torch_xla[tpu]:  launch/tpu-vm.sh exp.yaml --out DIR
# For a pod, run it on every host, with DIR on a shared file system and CHIPS (4) chips a host:
#   gcloud compute tpus tpu-vm ssh NAME --worker=all --command='HOSTS=2 HEAD=HOST0 launch/tpu-vm.sh ...'
export PJRT_DEVICE=${PJRT_DEVICE:-TPU}
if [ "${HOSTS:-1}" = 1 ]; then
    exec regkit run "$@" launcher=xla
fi
exec torchrun --nnodes="$HOSTS" --nproc-per-node="${CHIPS:-4}" \
    --rdzv-backend=c10d --rdzv-endpoint="${HEAD:?}:${PORT:-29400}" \
    -m regkit run "$@" trainer.device=xla
