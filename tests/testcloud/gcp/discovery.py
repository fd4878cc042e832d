"""Google's own description of its APIs, which requests and replies are both held to."""

import json
import re
from functools import cache
from importlib.resources import files

from tests.testcloud.gcp.protocol import Refused, invalid

APIS = (
    "artifactregistry",
    "compute",
    "file",
    "iam",
    "storage",
    "cloudbilling",
    "cloudresourcemanager",
    "serviceusage",
)
_TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "array": list,
    "object": dict,
    "any": object,
}


class Document:
    def __init__(self, api):
        folder = files("googleapiclient") / "discovery_cache" / "documents"
        self._root = json.loads((folder / f"{api}.v1.json").read_bytes())
        self._methods = {}
        for method in _methods(self._root):
            template = self._root["servicePath"] + method.get("flatPath", method["path"])
            shape = (method["httpMethod"], template.count("/"))
            self._methods.setdefault(shape, []).append((template, method))

    def method(self, verb, path):
        """The one whose path fits. A fixed word beats a variable, as `family` does an image."""
        candidates = self._methods.get((verb, path.count("/")), [])
        fitting = [pair for pair in candidates if _pattern(pair[0]).fullmatch(path)]
        if not fitting:
            raise Refused(404, "notFound", f"No method has the path {verb} {path}")
        return min(fitting, key=lambda pair: pair[0].count("{"))[1]

    def check_request(self, method, query, body):
        known = self._root["parameters"] | method.get("parameters", {})
        if unknown := query.keys() - known.keys():
            raise invalid(f"Unknown query parameter {sorted(unknown)}")
        if "request" in method:
            self.check(body, method["request"], "resource")

    def check(self, value, schema, where):
        if "$ref" in schema:
            schema = self._root["schemas"][schema["$ref"]]
        if value is None or (
            "int" in schema.get("format", "") and re.fullmatch(r"-?\d+", f"{value}")
        ):
            return  # Google's JSON takes a number in quotes or without
        if not isinstance(value, _TYPES[schema["type"]]):
            raise invalid(f"Invalid value for field '{where}': {value!r} is no {schema['type']}")
        if value and "enum" in schema and value not in schema["enum"]:
            raise invalid(f"Invalid value for field '{where}': '{value}'")
        pattern = schema.get("pattern") if schema["type"] == "string" else None
        if value and pattern and not re.fullmatch(pattern, value):
            raise invalid(f"Invalid value for field '{where}': '{value}'. Must match a regex")
        if schema["type"] == "array":
            for index, item in enumerate(value):
                self.check(item, schema["items"], f"{where}[{index}]")
        elif schema["type"] == "object":
            for key, item in value.items():
                inner = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
                if inner is None and item == []:
                    continue  # the provider sends some fields of its own, empty
                if inner is None:
                    raise invalid(f"Invalid JSON payload: unknown name '{key}' at '{where}'")
                self.check(item, inner, f"{where}.{key}")


@cache
def document(api):
    if api not in APIS:
        raise Refused(404, "notFound", f"The test cloud has no API called {api}")
    return Document(api)


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from _methods(inner)


@cache
def _pattern(template):
    return re.compile(re.sub(r"\{[^}]+\}", "[^/:]+", template))
