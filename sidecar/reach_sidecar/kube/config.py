"""The injector's config file: what holds for every pod whose annotations do not say otherwise."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from reach_sidecar.kube.manifest import InjectionError
from reach_sidecar.policy.source import Fault, PolicyError, read
from reach_sidecar.policy.typed import Converter
from reach_sidecar.settings import Section

NAME = r"^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?$"
Name = Annotated[str, msgspec.Meta(pattern=NAME)]


class Reference(Section, frozen=True):
    name: Name


class Resources(Section, frozen=True):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class Config(Section, frozen=True, rename="camel"):
    image: str = ""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    image_pull_secrets: tuple[Name | Reference, ...] = ()
    mode: Literal["transparent", "proxy"] = "transparent"
    policy: Name = "agent-reach-policy"
    secret: Name = "agent-reach"
    # No CPU limit: throttling would delay every call of the agent.
    resources: Resources = msgspec.field(
        default_factory=lambda: Resources(requests={"cpu": "100m", "memory": "128Mi"}, limits={"memory": "512Mi"})
    )


def load_config(file: Path | None, image: str | None = None) -> Config:
    config = Config()
    if file:
        faults: list[Fault] = []
        if node := read(file.read_bytes(), faults):
            config = Converter(faults).convert(node, Config, "the config")
        if faults:
            raise InjectionError(str(PolicyError(str(file), faults)))
    config = msgspec.structs.replace(config, image=image or config.image)
    if not config.image:
        raise InjectionError("the sidecar's image is not named; set image in the --config file, or give --image")
    return config
