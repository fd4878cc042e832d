"""Measures how soon input past a limit is refused.

Run it with `python -m perf.refusals`. Each command must exit 2 and name its limit.
The baseline is a small job file with one misspelled key.
"""

import argparse
import tempfile

from perf.measure import Row, report, sample
from tests.support.workspace import Workspace

JOB = ("run", "job.yaml", "--dry-run")
BENCH = ("bench", "dry-run", "--system-config=slurm.toml", "--test-scenario=scenario.toml")


def scenario(nodes: str = "n1", tests: int = 1) -> str:
    test = f'test_template_name = "Sleep"\ncmd_args.seconds = 1\nnodes = ["{nodes}"]\n'
    return 'name = "s"\n' + "".join(f'[[Tests]]\nid = "t{n}"\n{test}' for n in range(tests))


def cases() -> list[tuple[str, tuple[str, ...], str, str]]:
    """Returns each case's name, command, file text, and what its message must hold."""
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    hundred, names = list(range(100)), ",".join(f"n{n}" for n in range(100_001))
    cube = f"run: x\nmatrix: {dict.fromkeys('ABCDE', hundred)}"
    return [
        ("baseline: a misspelled key", JOB, "run: x\nevn: {}", "unknown key"),
        ("a file of 100 MiB", JOB, "#" * (100 << 20), "1 MiB"),
        ("nested aliases", JOB, f"a0: &a0 [x]\n{levels}", "20,000 values"),
        ("a long text, aliased", JOB, f"run: [&a {'x' * 500_000}{', *a' * 5000}]", "characters"),
        ("100,000 levels", JOB, "run: " + "[" * 100_000, "32 levels"),
        ("nodes: 1e9", JOB, "run: x\nfleet: {nodes: 1e9}", "1,024"),
        ("ten billion trials", JOB, cube, "1,000"),
        ("100,000 values", JOB, f"run: x\nmatrix: {{A: {list(range(100_000))}}}", "20,000 values"),
        ("a range of a billion nodes", BENCH, scenario("n[1-1000000000]"), "100,000 nodes"),
        ("100,001 names, written out", BENCH, scenario(names), "100,000 nodes"),
        ("20,001 tests, written out", BENCH, scenario(tests=20_001), "20,000"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs, rows = range(parser.parse_args().runs), []
    with tempfile.TemporaryDirectory() as folder:
        user = Workspace(folder)
        user.write("slurm.toml", 'name = "here"\nscheduler = "slurm"\n')
        for name, command, text, limit in cases():
            user.write("job.yaml" if command is JOB else "scenario.toml", text)
            if limit not in (message := user.gpufleet(*command, code=2).stderr):
                raise SystemExit(f"{name} was refused without naming {limit}: {message:.500}")
            samples = [sample(["gpufleet", *command], user.root, user.env, code=2) for _ in runs]
            rows.append(Row(name, [each._replace(mib=0) for each in samples], 1))
    report(rows)


if __name__ == "__main__":
    main()
