# Two reserved nodes in the second zone, and no spot: a larger gang is topped up on demand.
# A pool uses them with `market: reserved` and `reservation_ids: [cr-0abc]`.
reservations:
  # With `ends_after_seconds` it would be a Capacity Block.
  - {id: cr-0abc, zone: eu-west-1b, instance_type: p4d.24xlarge, count: 2}
capacity:
  - {market: spot, count: 0}
# A subnet that a cluster file names comes into being by itself. List it here to choose its zone.
subnets:
  - {id: subnet-0abc, zone: eu-west-1b}
