# A private Slurm, run from this machine's own Slurm programs. Jobs in `fast` wait, so workers go to `slow`.
slurm:
  partitions:
    fast: {nodes: 1, gpus: 8, busy: true}
    slow: {nodes: 2, gpus: 8}
