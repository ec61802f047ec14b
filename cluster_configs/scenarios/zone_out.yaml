# The first zone is empty, and so is the spot market everywhere.
# For each launch the first entry that matches wins. With no match there is plenty.
capacity:
  - {zone: eu-west-1a, count: 0}
  - {market: spot, count: 0}
