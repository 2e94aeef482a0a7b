"""Text as search terms: five-letter stems, and pairs of characters for scripts that have no spaces."""

import re
import unicodedata

CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
STEM = 5
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_TOKEN = re.compile(rf"([{CJK}]+)|([^\W\d_{CJK}]{{2,}})")
_COMMON = frozenset(
    re.findall(
        r"\w+",
        """about also am an and any are as at be been but by can could did do does for from had has have he hello help
        her hi his how if in into is it its like me my need no not of on or our please she should so some than thank
        thanks that the their them then there these they this those to us want was we were what when where which who
        will with would you your""",
    )
)


def terms(text: str) -> list[str]:
    found = []
    for run, word in _TOKEN.findall(_HUMP.sub(" ", unicodedata.normalize("NFKC", text)).lower()):
        if run:
            found += [run[at : at + 2] for at in range(max(1, len(run) - 1))]
        elif word not in _COMMON:
            found.append((word.removesuffix("s") if len(word) > 3 else word)[:STEM])
    return found
