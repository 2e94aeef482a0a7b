"""The `reach` command. Each command imports what it needs when it runs, so that all start quickly."""

import click

from reach_sidecar.cli import (
    capture,
    console,
    drill,
    explain,
    init,
    kube,
    lint,
    operating,
    policies,
    replay,
    report,
    serving,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="agent-reach-sidecar")
def main() -> None:
    """A sidecar that makes an AI agent's tool calls safe and reliable, with no change to the agent."""


@main.command()
def demo() -> None:
    """Show what the sidecar does, with a scripted model and a toy shop. No key is needed."""
    from reach_sidecar.demo import run

    raise SystemExit(run())


for command in (
    serving.run,
    serving.exec_,
    init.init,
    policies.check,
    lint.lint,
    policies.schema,
    policies.route,
    operating.writes,
    operating.approvals,
    console.console,
    explain.explain,
    report.report,
    replay.replay,
    drill.drill,
    capture.capture,
    kube.inject,
    kube.injector,
):
    main.add_command(command)
