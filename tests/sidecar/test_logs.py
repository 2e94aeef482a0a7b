import logging
import os
import re

from reach_sidecar.logs import BACKLOG_LINES, LogHandler


def test_every_line_for_a_blocked_pipe_is_written_later_or_counted_as_lost():
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe, open(writer, "wb"):
        handler, sent = LogHandler(writer), 3 * BACKLOG_LINES
        for _ in range(sent):
            handler.emit(logging.makeLogRecord({"msg": "x" * 2000}))
        written = lost = 0
        while written + lost < sent:
            told = re.fullmatch(rb"(\d+) log lines were lost\n", pipe.readline())
            written, lost = written + (not told), lost + (int(told[1]) if told else 0)
    assert written + lost == sent
    assert BACKLOG_LINES <= written < sent
