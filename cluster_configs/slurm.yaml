# A cluster of Slurm jobs. Run `ray up` on a login node. See docs/slurm.md.
cluster_name: lab
max_workers: 8

provider:
  type: external
  module: ray_fallback_provider.FallbackNodeProvider
  # Tried in this order, for the head too. A job that still waits after `wait_seconds` moves on.
  pools:
    - {name: ours, cloud: slurm, partition: fast, wait_seconds: 60}
    - name: shared
      cloud: slurm
      partition: slow
      qos: normal
      account: lab
      node_config:
        sbatch: {time: "12:00:00"}  # this partition allows less; a pool cannot change resources

head_node_type: head
available_node_types:
  # A node type is the sbatch flags of one node. Its resources are filled in from them.
  head:
    node_config:
      sbatch: {cpus-per-task: 4, mem: 16G, time: "2-00:00:00"}  # the cluster ends with its head
    resources: {}
  one-gpu:
    node_config:
      sbatch: {gres: "gpu:1", cpus-per-task: 8, mem: 60G, time: "1-00:00:00"}
    resources: {}
  eight-gpus:
    node_config:
      sbatch: {gres: "gpu:8", cpus-per-task: 64, mem: 500G, time: "1-00:00:00"}
    resources: {}

# Ray requires these three keys. Nothing is installed: nodes use the Python that ran `ray up`.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
