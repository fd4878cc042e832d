import json
from pathlib import Path

from click.testing import CliRunner

from gpufleet.cli import app
from gpufleet.errors import BadInput

HEADER = Path(__file__).with_name("ray_config_def.h")


def printed(*arguments):
    result = CliRunner().invoke(app, ["ray", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def parsed(*arguments):
    return json.loads(printed(*arguments))


def refusal(*arguments):
    result = CliRunner().invoke(app, ["ray", *map(str, arguments)])
    assert isinstance(result.exception, BadInput), result.output
    assert not result.stdout
    return str(result.exception)


def packets_with_no_route(workspace):
    """The kernel counts every try to leave this network, be it for metadata or a usage report."""
    names, counts = workspace.run("grep", "^Ip:", "/proc/net/snmp").stdout.splitlines()
    return int(counts.split()[names.split().index("OutNoRoutes")])
