"""Builders, a scripted model and a real sidecar process, for testing plugins and policies."""

from reach_sidecar.testing.builders import ManualClock, MemoryJournal, Rig, a_call, a_result, a_rig, a_turn
from reach_sidecar.testing.model import ScriptedModel
from reach_sidecar.testing.process import Sidecar
from reach_sidecar.testing.script import Say, Use
from reach_sidecar.testing.server import Server

__all__ = [
    "ManualClock",
    "MemoryJournal",
    "Rig",
    "Say",
    "ScriptedModel",
    "Server",
    "Sidecar",
    "Use",
    "a_call",
    "a_result",
    "a_rig",
    "a_turn",
]
