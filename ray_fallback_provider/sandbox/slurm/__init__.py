"""A private real Slurm, run from the machine's own binaries."""
