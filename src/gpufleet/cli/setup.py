"""Defines the commands that prepare or check a machine."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpufleet.cli import options
from gpufleet.cli.output import print_json
from gpufleet.clouds import rented
from gpufleet.errors import BadInput
from gpufleet.progress import log
from gpufleet.spec.terms import Cloud

if TYPE_CHECKING:
    from gpufleet.clouds.base import Check


@click.command(short_help="Print the settings that plain pulumi needs.")
def env() -> None:
    """Print the settings that plain pulumi needs. Use `eval "$(gpufleet env)"`."""
    from gpufleet.fleet.kept_files import retain_all_kept_files
    from gpufleet.stack.backend import pulumi_folder
    from gpufleet.stack.lookup import current_backend

    backend = current_backend()
    retain_all_kept_files(backend)  # plain Pulumi is about to be used
    settings = {**backend.settings(), "PULUMI_PYTHON_CMD": sys.executable}
    for name, value in settings.items():
        print(f"export {name}={shlex.quote(value)}")
    for program, folder in (("pulumi", pulumi_folder()), ("pyinfra", Path(sys.executable).parent)):
        if not shutil.which(program):
            print(f'export PATH="$PATH":{shlex.quote(str(folder))}')


@click.command()
@click.option("--link-into", type=options.FOLDER, metavar="DIR", help="Also link them into DIR.")
def install_tools(link_into: Path | None) -> None:
    """Install Pulumi and tmux now, if they are missing."""
    from gpufleet import tools

    for tool in (tools.PULUMI, tools.TMUX):
        path = tools.link_into(link_into, tool) if link_into else tools.find(tool)
        print(f"{tool.program}: {path}")


@click.command()
@options.clouds
@options.flag("--live", help="Also take a few small nodes through their whole life, for cents.")
@options.flag("--gpu", help="With --live, also try PyTorch and NCCL on a GPU node.")
@options.yes
@options.catalog
@options.json
def doctor(
    clouds: tuple[Cloud, ...], live: bool, gpu: bool, yes: bool, catalog: Path | None, json: bool
) -> None:
    """Check tools, credentials, permissions and quota."""
    from dataclasses import asdict

    from gpufleet.fleet.doctor import examine
    from gpufleet.stack.project import find_project

    if live and not (clouds and set(clouds) <= set(rented())):
        raise BadInput("--live rents a node, so say where: --cloud aws or --cloud gcp")
    if gpu and not live:
        raise BadInput("--gpu rents a node, so it needs --live")
    project = find_project()
    checks = examine(project, clouds)
    if live:
        from gpufleet.cli.live_doctor import live_checks, print_report

        tried = []
        if any(check.verdict == "failed" for check in checks):
            log.warning("no node is rented until the checks below pass")
        else:
            tried = live_checks(list(dict.fromkeys(clouds)), catalog, gpu=gpu, ask=not yes)
        if not json:
            _print_checks([*checks, *(check for check in tried if check.verdict != "ok")])
        print_report(checks, tried, project, clouds, json=json)
        checks += tried
    elif json:
        print_json([asdict(check) for check in checks])
    else:
        _print_checks(checks)
    sys.exit(1 if any(check.verdict == "failed" for check in checks) else 0)


def _print_checks(checks: list["Check"]) -> None:
    for check in checks:
        print(f"{check.verdict:8}{check.subject}: {check.detail}")
        if check.remedy and check.verdict != "ok":
            print(f"{'':8}to mend it: {check.remedy}")


@click.command()
@click.argument("kind", type=click.Choice(["job", "stack"]))
def schema(kind: str) -> None:
    """Print the JSON Schema of a file, for your editor."""
    from gpufleet.spec.schema import schema_of

    print_json(schema_of(kind))


COMMANDS = (env, install_tools, doctor, schema)
