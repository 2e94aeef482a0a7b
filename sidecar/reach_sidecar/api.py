"""The public plugin API. Built-in plugins use this and nothing else, as outside plugins do."""

from reach_sidecar import jsontext, limits, webhooks
from reach_sidecar.calls import Call, Hold, Link, Mend, Receipt, Refuse, Rewrite, Send, Verdict
from reach_sidecar.cel import Expression, ExpressionError
from reach_sidecar.clock import Clock
from reach_sidecar.declared import Route, Served, Tool
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.events import Caller, Event, new_id, read_numbers, write_numbers
from reach_sidecar.fields import MISSING, FieldPath
from reach_sidecar.findings import Finding, Subject
from reach_sidecar.heavy import aside
from reach_sidecar.hookspecs import hookimpl
from reach_sidecar.limits import Unreadable
from reach_sidecar.lru import Lru
from reach_sidecar.messages import KEY_HEADER, SAFE_METHODS, USED_HEADER, Broken, Headers, Request, Result, Stream
from reach_sidecar.refusals import Refusal
from reach_sidecar.secrets import Secret, SecretError, placeholder
from reach_sidecar.services import AdminError, Services
from reach_sidecar.settings import Duration, Parsed, Rate, Section, Settings
from reach_sidecar.store import Rows, Store, StoreError
from reach_sidecar.templates import Template
from reach_sidecar.turns import (
    NOTE,
    Answer,
    DescribeTool,
    DropTools,
    Edit,
    Message,
    Notice,
    OfferTool,
    OrderResults,
    Pin,
    Proposal,
    SetText,
    ToolSpec,
    Turn,
    Usage,
)
from reach_sidecar.webhooks import Webhook

__all__ = [
    "KEY_HEADER",
    "MISSING",
    "NOTE",
    "SAFE_METHODS",
    "USED_HEADER",
    "AdminError",
    "Answer",
    "Broken",
    "Call",
    "Caller",
    "Clock",
    "DescribeTool",
    "DropTools",
    "Duration",
    "Edit",
    "Endpoint",
    "Event",
    "Expression",
    "ExpressionError",
    "FieldPath",
    "Finding",
    "Headers",
    "Hold",
    "Link",
    "Lru",
    "Mend",
    "Message",
    "Notice",
    "OfferTool",
    "OrderResults",
    "Parsed",
    "Pin",
    "Proposal",
    "Rate",
    "Receipt",
    "Refusal",
    "Refuse",
    "Request",
    "Result",
    "Rewrite",
    "Route",
    "Rows",
    "Secret",
    "SecretError",
    "Section",
    "Send",
    "Served",
    "Services",
    "SetText",
    "Settings",
    "Store",
    "StoreError",
    "Stream",
    "Subject",
    "Template",
    "Tool",
    "ToolSpec",
    "Turn",
    "Unreadable",
    "Usage",
    "Verdict",
    "Webhook",
    "aside",
    "hookimpl",
    "jsontext",
    "limits",
    "new_id",
    "placeholder",
    "read_numbers",
    "webhooks",
    "write_numbers",
]
