"""What to launch for the pending demand. Pure: no clock, no cloud, no I/O."""
