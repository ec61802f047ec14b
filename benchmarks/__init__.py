"""This provider beside stock Ray. `python -m benchmarks` runs them; docs/benchmarks.md has the method."""
