# An ordinary cluster file: spot first, then on-demand, each in three zones.
cluster_name: demo
max_workers: 4
provider:
  type: external
  module: ray_fallback_provider.FallbackNodeProvider
  region: eu-west-1
  availability_zone: eu-west-1a,eu-west-1b,eu-west-1c
  cache_stopped_nodes: false
  pools:
    - {name: spot, market: spot}
    - {name: on-demand, market: on-demand}
auth: {ssh_user: ubuntu}
head_node_type: head
available_node_types:
  head: {node_config: {InstanceType: m5.large, ImageId: ami-0abc}, resources: {}}
  a100: {node_config: {InstanceType: p4d.24xlarge, ImageId: ami-0abc}, resources: {}}
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
