"""The files that `ray-fallback demo` runs."""
