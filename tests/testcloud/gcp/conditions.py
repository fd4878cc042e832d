"""The part of IAM's condition language that the test cloud evaluates. It refuses the rest."""

import re

from tests.testcloud.gcp.protocol import invalid

_TEST = re.compile(r'resource\.name(?: == "([^"]*)"|\.startsWith\("([^"]*)"\))')


def check(policy):
    for binding in policy.get("bindings", []):
        if "condition" not in binding:
            continue
        if policy.get("version") != 3:
            raise invalid("A policy with conditions must have version 3.")
        for test in _alternatives(binding):
            if "objectListPrefix" in test:
                raise invalid("objectListPrefix is supported only in Credential Access Boundaries.")
            if not _TEST.fullmatch(test):
                raise invalid(f"The test cloud does not evaluate the condition {test}")


def hold(binding, resource):
    if "condition" not in binding:
        return True
    tests = (_TEST.fullmatch(test).groups() for test in _alternatives(binding))
    return any(resource.startswith(start) if start else resource == whole for whole, start in tests)


def _alternatives(binding):
    return binding["condition"]["expression"].split(" || ")
