# hvdtrain launch cluster=slurm writes a batch script and submits it.
scheduler: slurm
slurm:
  nodes: 3
  ranks_per_node: 8
  minutes: 1440
