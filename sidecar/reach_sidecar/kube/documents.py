"""Reads and writes manifests so that every value means to Kubernetes what it meant before.

PyYAML and Kubernetes disagree on scalars such as `y`, `1e3`, `12:30` and `2024-01-01`. So those that we have no need to
understand stay text, and are written bare only if they came bare.
"""

import re
from typing import Any

import yaml

from reach_sidecar.kube.manifest import InjectionError, copied

_TAG = "tag:yaml.org,2002:"
_SURELY_TEXT = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)(?:[A-Za-z/]|--[a-z])")


class _Bare(str):
    pass


class _Loader(yaml.SafeLoader):
    def text(self, node: yaml.ScalarNode) -> str:
        return node.value if node.style else _Bare(node.value)


class _Dumper(yaml.SafeDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        bare = isinstance(value, _Bare) or _SURELY_TEXT.match(value)
        return self.represent_scalar(f"{_TAG}str", str(value), "|" if "\n" in value else None if bare else '"')


for _side in (_Loader, _Dumper):
    _side.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in found if tag.removeprefix(_TAG) in ("null", "bool", "merge")]
        for first, found in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _side.add_implicit_resolver(f"{_TAG}int", re.compile(r"^(?:0|-?[1-9][0-9]{0,30})$"), list("-0123456789"))
_Loader.add_constructor(f"{_TAG}str", _Loader.text)
_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(_Bare, _Dumper.text)


def read(data: bytes, name: str) -> list[Any]:
    try:
        return [copied(document) for document in yaml.load_all(data, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InjectionError(f"{name}:{line}: this is not valid YAML ({error.problem})") from None
    except yaml.reader.ReaderError as error:
        raise InjectionError(f"{name}: this is not text ({error.reason}); save the file as UTF-8") from None
    except RecursionError:
        raise InjectionError(f"{name}: this is nested too deep, or an alias holds itself") from None


def write(documents: list[Any]) -> bytes:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20).encode()
