"""`python -m ray_fallback_provider` is the `ray-fallback` command."""

from ray_fallback_provider.cli.main import main

if __name__ == "__main__":
    main(prog_name="ray-fallback")
