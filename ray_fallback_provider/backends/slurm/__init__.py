"""Slurm: a pool is a partition, and a node is a job or one task of a job."""
