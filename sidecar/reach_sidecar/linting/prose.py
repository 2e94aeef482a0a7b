"""What a description says, in English or Chinese, as far as its phrasing shows."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    # With ASCII, a word ends where Chinese begins.
    return re.compile("|".join(patterns), re.IGNORECASE | re.ASCII)


_SENTENCE_END = re.compile(r"[.!?;]\s|[。！？；]|\n\s*(?=[-*•#\n]|\d+[.)]|[A-Z][a-z ]{2,20}:)")
_CLAUSE_END = re.compile(r"[,，:：(（—]|\bbut\b")
_EN_NOT = r"(?:\b(?:not|never|cannot|avoid|no need to)|n't)"
_ZH_NOT = r"(?:不(?:[要得可能应该必用宜需]|建议)|无[需须]|禁止|严禁|避免|勿|(?<![识类级性区分特个差])别)"
_WHEN = r"(?:when(?:ever)?|if|for|to|after|before|once|only|first|during|as soon as|in case|on)\b"

_USE = _any_of(
    rf"\b(?:use|call|invoke|choose|pick|prefer|run) (?:it|this|me)\b(?: \w+){{0,3}}? {_WHEN}",
    rf"(?:^\W*|[,:] |\b(?:only|always|please|should|must) )(?:use|call|invoke)(?: \w+){{0,3}}? {_WHEN}",
    rf"\b(?:useful|helpful|best|ideal|suitable|intended|meant|good|perfect) {_WHEN}",
    rf"(?:^\W*|\b(?:is|be|best) (?:\w+ly )?)(?:used|called|invoked)(?: \w+ly)? {_WHEN}|\bonly when\b",
    r"\bwhen to use\b|\buse cases?\b|^\W*(?:for|only (?:for|when|if|after)) ",
    r"\b(?:when(?:ever)?|if|once|after) (?:the |an? )?(?:user|customer|caller|someone|you)s?\b",
    r"\b(?:when(?:ever)?|if|for|to)\b.{1,120}\b(?:use|call) (?:it|this)\b",
    r"[时后前][，,]?\s*[才再请可以应该需要就即必须优先]{0,4}(?:使用|调用|选用|用)",
    # A bare 用于 says what a tool does, as most Chinese descriptions begin.
    r"适用于|适用.{0,2}[：:]|(?:^|[，,：:]\s*|[工具口最仅只])适[用合]|用于.{0,40}(?:时|场景|情况下?)(?:[，,]|$)",
    r"使用场景|使用时机|何时使用|[仅只][在当限]|(?:当|如果|若)(?:用户|客户|顾客|你|需要)",
    r"(?:使用|调用|用)[本此该这]个?(?:工具|接口|函数)",
)
_DO_NOT_USE = _any_of(
    rf"{_EN_NOT} (?:\w+ ){{0,2}}?(?:use|using|used|call|calling|called|invoke|invoked)\b(?!.{{0,12}}\bagain\b)",
    r"(?:\bnot|\bnever|n't) (?:for|when|if|to be|meant|intended|suitable|suited|designed|appropriate|needed)\b",
    r"\bavoid (?:it|this|for|when|if)\b|\bunsuitable\b",
    rf"{_ZH_NOT}(?!再次|重复|重新)[^，,]{{0,20}}?(?:用|拿)|不适[用合]|不用于",
)
# These rule cases out too, and may say when to use it in the same breath.
_LIMITS = _any_of(
    r"\b(?:use|call|see|prefer|try)\b.{0,80}\b(?:instead|unless|rather than)\b|^\W*instead\b",
    r"\bonly (?:use|call|for|when|if|after|once)\b|\b(?:use|call)(?: \w+){0,2} only\b",
    r"(?:^\W*|\b(?:it|this|tool|function|but|and) )(?:does not|doesn't|cannot|can't|will not|won't) (?!retry|exist)",
    r"\b(?:for|to|if|otherwise)\b.{0,80}\b(?:use|call|see|prefer) (?:the )?`?[a-z0-9]+_\w+",
    r"改用|换用|而不是|而非|除非|不支持|不能|无法用|不负责|不处理|[仅只][在当限用适]|才能?(?:使用|调用)",
    r"[请应]该?(?:使用|调用|用)\s*`?[a-z]\w+",
)
_RETURNS = _any_of(
    r"\b(?:returns|returned|returning|outputs|yields|responds with|replies with|answers with|gives back)\b",
    r"(?:^\W*|\b(?:and|will|can|then) |[,:] ?)(?:return|output|gives)\b|\b(?:result|response)s?:|->|→",
    r"\b(?:result|response|output|answer|reply)s? (?:is|are|has|have|holds?|contains?|includes?|lists?|will)\b",
    r"返回|输出|回传|(?:结果|响应)中?(?:[为是含有：:]|包[含括])",
)
_EXAMPLE = _any_of(
    r"\be\.? ?g\b|\bexamples?\b|\bfor instance\b|\bsuch as\b|\bas in\b|\bex[.:]|\bsample:|(?<!would )\blike [\"'`\d]",
    r"(?<!\w)(?:'[^']{1,60}'|\"[^\"]{1,60}\"|`[^`]{1,60}`)|“[^”]{1,60}”|‘[^’]{1,60}’|「[^」]{1,60}」",
    r"示例|样例|举例|例[：:]|(?<![假不])如(?![果何下有需未无不])",
)

_FAILURE = _any_of(
    r"\b(?:fail\w*|errors?|time[sd]? ?outs?|unavailable|busy|succe\w+|works|rate.limit\w*|429|5\d\d|5xx)\b",
    r"失败|出错|错误|报错|异常|超时|繁忙|不可用|成功|限流",
)
# A verb is an order at the start of a clause, or after these.
_ORDER = (
    r"(?:^\W*|\b(?:please|just|simply|always|then|and|or|so|fails?|failure|errors?|timeout|times out|"
    r"you (?:should|must|may|can)|(?:safe|free|sure|ok|okay|fine|need|have|remember) to) |- )(?:\w+ly )?"
)
_THIS_CALL = r"(?: (?:it|this(?: \w+)?|the (?:same )?(?:call|request|tool|operation|query)))?"
_OFTEN = r"once|twice|again|an? few|several|\d+|\w+ times"
_HOW = rf"(?=\W*$| (?:up|at|until|after|with|on|upon|if|when|later|in|as|\w+ly|{_OFTEN})\b)"
_RETRY = _any_of(
    rf"{_ORDER}(?:re-?try{_THIS_CALL}{_HOW}|(?:try|attempt){_THIS_CALL} (?:again|once more)|keep (?:re)?trying)",
    r"\b(?:should|must|can|may) be (?:safely )?retried\b",
    r"(?:请|可以?|应该?|需要?|建议|务必|必须|就|则|稍后|稍候)[^，,]{0,8}?(?:重试|再试|多试)",
)
# These mean a retry only where a failure is spoken of: the next page is also a call made again.
_REPEAT = _any_of(
    rf"{_ORDER}(?:(?:call|run|send|invoke|submit){_THIS_CALL} (?:again|repeatedly)|keep calling|"
    rf"try (?:up to )?(?:\w+ ){{1,2}}times|(?:repeat|re-?send|re-?run|re-?submit|re-?attempt){_THIS_CALL}{_HOW})",
    r"重试|再试|多试|(?:重新|再次|反复|重复|继续|再)(?:调用|尝试|请求)",
)
_NO_ORDER = _any_of(
    rf"{_EN_NOT}(?! (?:succe|work|respond|answer|available|found|ready|go through))\b.{{0,40}}"
    r"\b(?:re-?\w+|try\w*|again|repeat\w*)\b",
    r"\b(?:user|customer|sidecar|system|server|client|whether|will)s?\b.{0,40}\b(?:re-?tr|try)",
    rf"(?:{_ZH_NOT}(?<!不可(?=用))|不会|是否|会|已|(?<!请)自动|用户|客户|系统将|用于|用来).{{0,12}}(?:[重再多]试|调用|尝试|请求)",
    r"不重试|[重再]试(?:次数|间隔|策略|机制|队列|记录|配置|时间|状态|[^，,]{0,6}的)",
)
# With other arguments it is another call, which the sidecar would not have made.
_CHANGED = _any_of(
    r"\b(?:different|another|other|corrected|broader|narrower|simpler|shorter|smaller|fewer|fix|correct)\b",
    r"更换|换一?个|换用|修改|修正|更正|调整|缩小|放宽",
)
_ABOUT_RETRIES = _any_of(r"re_?(?:try|tries|run|send|submit|drive)|attempt|backoff|重试")


def _sentences(text: str) -> list[str]:
    return [" ".join(part.split()) for part in _SENTENCE_END.split(text.replace("’", "'")) if part.strip()]


def says_when(text: str) -> bool:
    # What follows "do not use" is the opposite.
    return any(_USE.search(_DO_NOT_USE.split(sentence)[0]) for sentence in _sentences(text))


def says_when_not(text: str) -> bool:
    return any(_DO_NOT_USE.search(sentence) or _LIMITS.search(sentence) for sentence in _sentences(text))


def says_what_returns(text: str) -> bool:
    return any(map(_RETURNS.search, _sentences(text)))


def has_example(text: str) -> bool:
    return _EXAMPLE.search(text) is not None


def shows_example_of(name: str, text: str) -> bool:
    """Whether a tool's description gives a value for this parameter."""
    named = re.compile(rf"\b{re.escape(name)}\b", re.ASCII)
    return name in text and any(
        named.search(line) and has_example(line) for line in re.split(r"\n|。|\. (?=[A-Z])", text)
    )


def retry_order(name: str, text: str) -> str | None:
    """The sentence that tells the model to retry. What is named for retries may begin by saying what it does."""
    for sentence in _sentences(text)[bool(_ABOUT_RETRIES.search(name)) :]:
        patterns = (_RETRY, _REPEAT) if _FAILURE.search(sentence) else (_RETRY,)
        for clause in () if _CHANGED.search(sentence) else _CLAUSE_END.split(sentence):
            if any(pattern.search(clause) for pattern in patterns) and not _NO_ORDER.search(clause):
                return sentence.rstrip(".") if len(sentence) <= 80 else clause.strip(" .")[:80]
    return None
