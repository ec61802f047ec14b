"""A local EC2: moto for networks, keys and IAM, behind a layer that keeps instances in the Ledger."""
