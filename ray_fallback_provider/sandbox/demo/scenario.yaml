# The first zone and the spot market are out, and the second zone is one node short of the gang.
capacity:
  - {zone: eu-west-1a, count: 0}
  - {market: spot, count: 0}
  - {zone: eu-west-1b, instance_type: p4d.24xlarge, count: 2}
