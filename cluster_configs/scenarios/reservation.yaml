# Two reserved nodes in the second zone, and no spot: a larger gang is topped up on demand.
# A pool uses them with `market: reserved` and `reservation_ids: [cr-0abc]`.
reservations:
  # With `ends_after_seconds` it would be a Capacity Block.
  - {id: cr-0abc, zone: eu-west-1b, instance_type: p4d.24xlarge, count: 2}
capacity:
  - {market: spot, count: 0}
workload:
  - {gang: "4x{GPU: 8}", run_seconds: 3600}
