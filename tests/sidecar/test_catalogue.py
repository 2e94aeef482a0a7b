from importlib.metadata import EntryPoint

import pytest

from reach_sidecar import catalogue
from reach_sidecar.api import hookimpl
from reach_sidecar.catalogue import Catalogue, PluginError


def described(**attributes):
    attributes = {"kind": "guard", "rank": 1} | attributes
    return Catalogue.of({"mine": type("Mine", (), attributes)()})["mine"]


async def waits(self):
    pass


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"kind": None}, 'must declare kind = "guard"'),
        ({"kind": "optimizer"}, '"optimiser" (fails open)'),
        ({"rank": "first"}, "must declare its rank"),
        ({"rank": {"judge": "first"}}, "must declare its rank"),
        ({"rank": {"jugde": 1}}, "jugde"),
        ({"Settings": dict}, "subclass of reach_sidecar.api.Settings"),
        ({"jugde": hookimpl(lambda self: None)}, "unknown hook 'jugde'"),
        ({"judge": hookimpl(lambda self, request: None)}, "request"),
        ({"wrap": hookimpl(lambda self: None)}, "must be async"),
        ({"lifespan": hookimpl(waits)}, "must be an async generator"),
        ({"observe": hookimpl(waits)}, "must be a plain function"),
    ],
)
def test_a_plugin_that_is_declared_wrongly_is_named_with_what_to_change(attributes, words):
    with pytest.raises(PluginError, match=r"(?i)mine") as caught:
        described(**attributes)
    assert words in str(caught.value)


def test_a_hook_takes_only_the_arguments_that_it_wants_in_any_order():
    plugin = described(edit_result=hookimpl(lambda self, settings, call: (settings, call)))
    run = plugin.bind("edit_result", ("result", "call"), settings="settings", services="services")
    assert run("result", "call") == ("settings", "call")


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        (["reach_plugins.audit:Audit"] * 2, "two packages provide a plugin called mine; uninstall one"),
        (["no_such_module:Mine"], r"plugin mine \(no_such_module:Mine\) does not load: ModuleNotFoundError"),
    ],
)
def test_a_broken_installation_is_explained(monkeypatch, targets, words):
    monkeypatch.setattr(catalogue, "entry_points", lambda group: [EntryPoint("mine", t, group) for t in targets])
    with pytest.raises(PluginError, match=words):
        Catalogue.installed()


def test_the_built_in_plugins_are_found_by_entry_point_like_any_other():
    assert {"audit", "metrics", "validate"} <= {name for name, found in Catalogue.installed().items() if found.default}
