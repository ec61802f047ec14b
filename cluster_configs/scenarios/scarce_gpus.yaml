# A few large GPU nodes in each zone: only the third can hold a gang of four.
# `count` is room for live instances, so a terminated one gives its place back.
capacity:
  - {instance_type: p4d.24xlarge, market: spot, count: 0}
  - {instance_type: p4d.24xlarge, zone: eu-west-1a, count: 3}
  - {instance_type: p4d.24xlarge, zone: eu-west-1b, count: 2}
  - {instance_type: p4d.24xlarge, zone: eu-west-1c, count: 4}
  # Past `count`, here 0, the cloud answers with this error and not with a stockout.
  - {instance_type: g5.xlarge, error: VcpuLimitExceeded}
