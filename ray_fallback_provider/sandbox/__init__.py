"""Local stand-ins for the clouds, and nodes as local processes."""
