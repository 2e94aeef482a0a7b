"""What a run keeps in the store, so that a repeat can take it up."""

from typing import Any

from reach_plugins.workflow.plan import Plan
from reach_sidecar.api import Result, Rows, Store, jsontext

KEPT_SECONDS = 86400.0


class Progress:
    """A finished write stands. So does whatever a write was made from, once that write may have been sent.

    Read again, a balance would show the debit, and the credit that follows would be of another amount.
    """

    def __init__(self, run: str, plan: Plan, store: Store) -> None:
        self._run, self._plan, self._store = run, plan, store
        self._stored: set[str] = set()
        self._begun_before: list[str] = []
        self._failures: dict[str, int | None] = {}

    def _key(self, what: str, name: str) -> str:
        return "step:" + jsontext.digest(self._run, what, name, self._plan.steps[name].tool)

    async def standing(self) -> dict[str, Any]:
        """The data of the steps that are not to be run again."""
        names = self._plan.steps

        def read(rows: Rows) -> tuple[list[str], dict[str, bytes | None], dict[str, int | None]]:
            begun = [name for name in names if rows.get(self._key("begun", name), bool)]
            stand = {each for name in begun for each in (name, *self._plan.behind[name])}
            failures = {name: rows.get(self._key("failures", name), int) for name in names}
            return begun, {name: rows.get(self._key("data", name), bytes) for name in stand}, failures

        keys = [self._key(what, name) for name in names for what in ("begun", "data", "failures")]
        self._begun_before, found, self._failures = await self._store.update(read, keys)
        data = {name: jsontext.loads(text) for name, text in found.items() if text is not None}
        self._stored |= data.keys()
        return data

    def label(self, step: str) -> str:
        return f"{step} {self._failures.get(step) or 0}"

    def try_again(self, write: str) -> object:
        """Make the write another one the next time."""
        key, count = self._key("failures", write), (self._failures.get(write) or 0) + 1
        return self._store.update(lambda rows: rows.put(key, count, KEPT_SECONDS))

    async def begin(self, write: str, data: dict[str, Any]) -> None:
        await self._put({name: data[name] for name in self._plan.behind[write] - self._stored}, write)

    async def finish(self, write: str, data: Any) -> None:
        await self._put({write: data}, write)

    async def withdraw(self, write: str, result: Result) -> None:
        """One that has done nothing, now or before, may as well be made from what is true by then."""
        if result.refused or (result.did_nothing and write not in self._begun_before):
            await self._store.update(lambda rows: rows.delete(self._key("begun", write)))

    async def _put(self, data: dict[str, Any], write: str) -> None:
        texts = {self._key("data", name): jsontext.dumps(value) for name, value in data.items()}

        def put(rows: Rows) -> None:
            for key, value in (texts | {self._key("begun", write): True}).items():
                rows.put(key, value, KEPT_SECONDS)

        await self._store.update(put)
        self._stored |= data.keys()
