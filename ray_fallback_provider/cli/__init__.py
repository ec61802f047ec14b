"""The `ray-fallback` command."""
