"""Several Ray nodes on one host, each with its own ports, files and processes."""
