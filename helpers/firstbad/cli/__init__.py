"""The command line. Each command imports what it needs when it runs, so that --help is instant."""

from typing import Any

import click

from firstbad.cli.diagnose import diagnose, new, watch
from firstbad.cli.envs import envs, init, lab
from firstbad.cli.sweeps import bisect, report, run
from firstbad.errors import SetupError


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (SetupError, OSError) as error:
            click.echo(f"firstbad: {error}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo(
                "firstbad: interrupted. Earlier results are as they were, and the same command carries on.",
                err=True,
            )
            ctx.exit(130)


@click.group(
    cls=Commands,
    commands=[run, diagnose, watch, bisect, new, report, envs, lab, init],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="firstbad")
def main() -> None:
    """Find the first bad operation, decoding step and release of a PyTorch model."""
