# Two hours of shortages and the work that meets them, for `ray-fallback rehearse` with ../aws.yaml.
capacity:
  # For 20 minutes there is no 8-GPU node anywhere.
  - {instance_type: p4d.24xlarge, count: 0, until_seconds: 1200}
  # Then there are some on demand, but only the third zone can hold a gang of four.
  - {instance_type: p4d.24xlarge, market: spot, count: 0}
  - {instance_type: p4d.24xlarge, zone: eu-west-1a, count: 3}
  - {instance_type: p4d.24xlarge, zone: eu-west-1b, count: 2}
faults:
  # After 50 minutes two spot nodes get their notice.
  - {kind: interrupt, after_seconds: 3000, times: 2}
workload:
  - {name: training, gang: "4x{GPU: 8}", same_zone: true, after_seconds: 300, run_seconds: 5400}
  - {name: embeddings, tasks: "3x{GPU: 1}", run_seconds: 3600}
