"""The time of a SQL tool's call at the door, by the size of its result: `python -m tests.benchmarks.sql`."""

import http.client
import json
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing

from reach_sidecar.testing import Sidecar
from tests.support.postgres import PostgresServer

# How often each number of rows is asked for.
CALLS = {1: 1000, 1000: 100, 50_000: 5}
TABLE = """
create table orders (id integer primary key, name text, total numeric, at timestamptz, paid boolean, ref text);
with recursive c(n) as (select 1 union all select n + 1 from c where n < 50000)
insert into orders select n, 'customer ' || n, n * 1.25, '2024-01-01T09:00:00Z', n % 2 = 0, 'ref-' || n * 7919 from c;
analyze
"""


def timed(connection, tool, rows):
    started = time.perf_counter()
    connection.request("POST", f"/_reach/tools/{tool}", json.dumps({"rows": rows}))
    body = connection.getresponse().read()
    seconds = time.perf_counter() - started
    assert len(json.loads(body)["data"]) == rows
    return seconds


def main():
    with tempfile.TemporaryDirectory() as folder, PostgresServer() as postgres:
        postgres.run(TABLE)
        with closing(sqlite3.connect(f"{folder}/shop.db")) as db:
            db.executescript(TABLE)
        settings = {"query": "select * from orders where id <= :rows", "max_rows": max(CALLS), "max_bytes": 1 << 24}
        urls = {"sqlite": f"sqlite:///{folder}/shop.db", "postgresql": postgres.url}
        tools = {name: {"sql": {"url": url, **settings}} for name, url in urls.items()}
        with Sidecar({"version": 1, "tools": tools}) as sidecar:
            connection = http.client.HTTPConnection(sidecar.url.removeprefix("http://"))
            for tool in tools:
                for rows, calls in CALLS.items():
                    median = statistics.median(timed(connection, tool, rows) for _ in range(calls))
                    print(f"{tool:<11}{rows:>7} rows {median * 1000:7.1f} ms")


if __name__ == "__main__":
    main()
