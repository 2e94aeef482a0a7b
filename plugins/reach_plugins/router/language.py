"""What direct routing knows of English and Chinese."""

import re
import unicodedata
from collections.abc import Iterable

_NEGATION = re.compile(
    r"(?ai)\b(?:no|not|never|neither|nor|without|except|instead|stop|cancel|cannot|dont)\b|n't\b|[不没别勿]|无需|取消|除了"
)
# 会不会, 有没有 and the last word of 下雨不 ask a question, and deny nothing.
_YES_OR_NO = re.compile(r"(.)[不没]\1|(?<=[\u4e00-\u9fff])[不没]\??$")
# "It is raining" has the words of "Is it raining", and asks nothing.
_REMARK = re.compile(r"(?i)(?:it|there)(?:'s|s| is| are| will)\b[^?]*$")
_JOINT = re.compile(
    r"(?ai)\b(?:and|or|but|then|also|plus|if|unless|versus|vs)\b|[&和与或并]|然后|还有|以及|顺便|如果|还是|另外|同时"
)
# Words that make a request polite or make it a question. Prepositions and possessives are not among them, since
# "check in for my flight" is not "check a flight".
FILLER = (
    *re.findall(
        r"\S+",
        """a an any are can check could do find get give hello hey hi how how's hows i i'd is it it's me need please pls
        plz see show tell the there us want what what's whats would you kindly quick quickly just ok okay yo
        请问 请 麻烦 你好 您好 你能 你能不能 你可以 你知道 你帮我 帮我 帮忙 给我 告诉我 我想 想 知道
        查询 查看 查查 查 看看 看 一下 下
        瞅瞅 问一下 问下 想问 我想问 说说 怎么样 怎样 咋样 如何 是 什么 啥 多少 的 吗 么 嘛 呢 啊 呀 吧 呗
        能 能不能 可以 有没有 有哪些 有""",
    ),
    *("would like", "i'd like", "let me know", "look up", "to know", "to see", "for me"),
    *("good morning", "quick question", "do you know", "any idea", "help me", "to check"),
)
# Only at the end is thanks part of a request.
_THANKS = re.compile(r"(?i)(?:\bthanks|\bthank you|\bthx|谢谢|多谢|谢了)[.!。]*$")


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("’", "'").split())


def without_thanks(text: str) -> str:
    return _THANKS.sub("", text)


def is_negated(text: str) -> bool:
    return _NEGATION.search(_YES_OR_NO.sub("", text)) is not None


def is_remark(text: str) -> bool:
    return _REMARK.match(text) is not None


def is_compound(text: str) -> bool:
    return _JOINT.search(text) is not None


def any_of(phrases: Iterable[str]) -> str:
    """A pattern for the longest of these phrases. An English one must be whole words; Chinese has no such edges."""

    def whole(phrase: str) -> str:
        before, after = (char.isascii() and char.isalnum() for char in (phrase[0], phrase[-1]))
        return "(?<![a-z0-9])" * before + re.escape(phrase) + "(?![a-z0-9])" * after

    return "|".join(map(whole, sorted(filter(None, map(tidy, phrases)), key=len, reverse=True)))
