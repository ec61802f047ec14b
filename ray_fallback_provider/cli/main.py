"""The `ray-fallback` command. Each subcommand imports Ray and the cloud SDKs only once it runs."""

import click


@click.group()
@click.version_option(package_name="ray-fallback-provider")
def main() -> None:
    """Check, plan, rehearse and watch Ray clusters that fall back across zones, markets and clouds."""
