# Slurm first; when its queues are full, workers come from EC2. Run `ray up` on a login node.
# The compute nodes and the VPC must reach each other, by a VPN for example. See docs/slurm.md.
cluster_name: burst
max_workers: 8

provider:
  type: external
  module: ray_fallback_provider.FallbackNodeProvider
  pools:
    - {name: ours, cloud: slurm, partition: fast, wait_seconds: 60}
    - {name: shared, cloud: slurm, partition: slow, wait_seconds: 600}
    - name: aws
      cloud: aws
      region: eu-west-1
      max_nodes: 4
      node_config:
        SubnetIds: [subnet-0abc]  # one that is joined to the compute nodes' network
        SecurityGroupIds: [sg-0abc]  # it must let them in on every port
  max_usd_per_hour: 10  # Slurm's nodes count as free

auth:
  ssh_user: ubuntu  # for the EC2 nodes only

head_node_type: head  # the head must be on Slurm
available_node_types:
  head:
    node_config:
      sbatch: {cpus-per-task: 4, mem: 16G, time: "2-00:00:00"}
    resources: {}
  # A node type belongs to the cloud whose keys it uses. Either can run a task that needs one GPU.
  gpu-slurm:
    node_config:
      sbatch: {gres: "gpu:1", cpus-per-task: 4, mem: 16G, time: "1-00:00:00"}
    resources: {}
  gpu-aws:
    node_config: {InstanceType: g5.xlarge}
    resources: {}

# These run on every node, Slurm's too, where they share your HOME.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
