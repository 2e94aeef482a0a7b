"""One result in, one result out. Nothing else bears on it, so a result is trimmed the same way wherever it is met."""

import re
from typing import Annotated, Any

from msgspec import Meta

from reach_plugins.trim import marks, values
from reach_plugins.trim.fitting import Limit, fit_text, fit_value
from reach_plugins.trim.projection import project
from reach_plugins.trim.writing import ALL
from reach_sidecar import api
from reach_sidecar.api import MISSING, FieldPath

DEFAULT_CHARS = 2000
# Between prose, at about four bytes, and dense JSON. A Chinese character is three bytes and about one token.
BYTES_PER_TOKEN = 3
_OK = '{"status":"success","data":', ',"error":null}'
_FAILED = '{"status":"error","data":null,"error":', "}"
_NOT_ZERO = re.compile(r"-?[1-9]\d*")
_ERROR_TEXT = re.compile(r"\s*(\w*(error|exception)\s*:|error\b(?! *\w)|error (executing|calling)|traceback \()", re.I)


class Shape(api.Settings, frozen=True):
    # The least that holds an envelope and the way to the rest.
    max_chars: Annotated[int, Meta(ge=120)] | None = None
    max_tokens: Annotated[int, Meta(ge=40)] | None = None
    fields: tuple[FieldPath, ...] = ()
    compact: bool = False
    envelope: bool = False
    for_agent: bool = False
    keep_for: api.Duration = api.Duration(86400)

    @property
    def limit(self) -> Limit:
        if self.max_tokens:
            return Limit(self.max_chars or ALL, self.max_tokens * BYTES_PER_TOKEN)
        return Limit(self.max_chars or DEFAULT_CHARS)


def _is_error(value: Any) -> bool:
    """A code or a count of 0 means that all is well, and a fraction is a measurement."""
    return _NOT_ZERO.fullmatch(value.text) is not None if isinstance(value, values.Number) else bool(value)


def _is_failure(value: Any) -> bool:
    if isinstance(value, dict):
        said = _is_error(value.get("error")) or (_is_error(value.get("errors")) and not value.get("data"))
        return said or value.get("status") == "error" or value.get("ok") is False or value.get("success") is False
    return isinstance(value, str) and _ERROR_TEXT.match(value[:100]) is not None


def _projected(value: Any, fields: tuple[FieldPath, ...], enveloped: bool) -> Any:
    if not enveloped:
        return project(value, [field.steps for field in fields])
    data = project(value["data"], [f.steps[1:] if f.steps[0] == "data" else f.steps for f in fields])
    return value if data is value["data"] else value | {"data": data}


def trim(text: str, shape: Shape, *, failed: bool = False, fetchable: bool = True) -> str:
    """The result as it is to be shown. If it is `fetchable`, one that lacks anything says how to get the rest."""
    limit = shape.limit
    if limit.allows(text) and not (shape.fields or shape.envelope or shape.compact):
        return text
    note = marks.note(text) if fetchable else ""
    whole = values.parse(text)
    if whole is MISSING or isinstance(whole, values.Number):
        if not shape.envelope:
            return text if limit.allows(text) else fit_text(text, limit, note)
        whole = whole if whole is not MISSING and len(text) < 40 else text
    failed = failed or _is_failure(whole)
    enveloped = isinstance(whole, dict) and whole.keys() >= {"status", "data", "error"}
    # The fields are those of a good answer. A failure would lose its explanation.
    value = _projected(whole, shape.fields, enveloped) if shape.fields and not failed else whole
    before, after = ("", "") if enveloped or not shape.envelope else _FAILED if failed else _OK
    if value is whole and not (before or shape.compact) and limit.allows(text):
        return text
    return before + fit_value(value, limit.less(len(before + after)), note, partial=value is not whole) + after
