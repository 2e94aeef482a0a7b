"""What secrets and personal data look like. Where a pattern has a group called `value`, only that is redacted."""

import re

# These match a field's name in lower case, with `_` between its words.
SECRET_NAME = re.compile(
    r"(?:^|_)(?:pin|otp|pass|pwd|cvv2?|cvc|auth|jwt|bearer)$|密码|口令|密钥"
    r"|(?:pass(?:word|wd|phrase|code)s?|secrets?|token|authorization|cookies?|credentials?"
    r"|(?:api|access|secret|private|signing|subscription|license)_?keys?|(?:access|refresh|auth)_tokens)"
    r"(?:_(?:hash|value|confirm|confirmation|\d))?$"
)
# A short `key` is more often a map's or a ticket's.
LONG_SECRET_NAME = re.compile(r"^key$|(?:^|_)(?:sig|signature)$")
PASSWORD_NAME = re.compile(r"(?:pass(?:word|wd|phrase|code)|pwd|密码|口令)$")
HEADER_NAME = re.compile(r"(?:cookies?|authorization|credentials?)$")
PERSONAL_NAME = re.compile(
    r"(?:^|_)(?:(?:tele|cell)?phones?|mobile|tel|fax|ssns?|social_?security|national_?(?:id|insurance)|nino|passport"
    r"|tax_?(?:payer_?)?id|id_?card|driv(?:ers?|er_s|ing)_?licen[cs]e|iban)(?:_?(?:numbers?|num|no|last_?4))?$"
    r"|card_?(?:number|no)$|手机|电话|卡号|身份证|护照"
)
# A name, or the words before a number, which say that it is no phone and no card.
REFERENCE = re.compile(
    r"(?i)(?:(?:order|invoice|tracking|ticket|sku)(?:[ _]?(?:number|no))?s?|(?<![a-z])ids?|单号|订单|编号)"
    r"(?: is|是|为)?[\s\"':：=#./]*$"
)

KEYS = [
    re.compile(pattern)
    for pattern in (
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
        r"(?:[Bb]earer|BEARER) +(?P<value>(?![a-z]{1,15}\b[^-_])[A-Za-z0-9._~+/-]{7,}[A-Za-z0-9_~+/-]=*)",
        r"uthorization[\"']?: *[\"']?(?:Basic|Token) +(?P<value>[A-Za-z0-9._~+/-]{8,}=*)",
        r"(?<![A-Za-z0-9_-])eyJ[A-Za-z0-9_-]{5,2000}\.[A-Za-z0-9_-]{2,}\.[A-Za-z0-9_-]*",
        r"(?<![A-Za-z0-9])(?:sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|gsk_"
        r"|AIza|ya29\.|AKIA|ASIA)[A-Za-z0-9_-]{16,}",
        r"://[^\s/:@]{0,200}:(?P<value>[^\s/@]{1,200})@",
    )
]
EMAIL = re.compile(r"(?<![A-Za-z0-9._%+-])[A-Za-z0-9._%+-]{1,64}(?:@|%40)(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}")
NUMBER = re.compile(
    r"(?=[+(0-9])(?<![A-Za-z0-9_])(?<![0-9][.-])(?:"
    r"\+[1-9](?:[ .()-]{0,2}[0-9]){7,14}"
    r"|(?:1[ .-])?(?:\([0-9]{3}\) ?|[0-9]{3}[ .-])[0-9]{3}[ .-][0-9]{4}"
    r"|1[3-9][0-9][ -][0-9]{4}[ -][0-9]{4}|0[0-9]{2,3}-[0-9]{7,8}|[0-9]{3}-[0-9]{2}-[0-9]{4}"
    r"|(?P<card>[2-6][0-9]{3}(?:[ -][0-9]{4}){3}(?: [0-9]{3}(?![0-9/]))??|3[47][0-9]{2}[ -][0-9]{6}[ -][0-9]{5})"
    r"|(?P<national>(?:\(0[1-9][0-9]{0,3}\) ?[0-9]{3,4}[ -]?[0-9]{3,4}|0[1-9](?:[ .-][0-9]{2}){4}"
    r"|0[1-9][0-9]{0,3}(?:[ -][0-9]{3,4}[ -][0-9]{3,4}|[ /-][0-9]{6,8})|[6-9][0-9]{4} [0-9]{5}|07[0-9]{9}))"
    r"|(?P<bare>1[3-9][0-9]{9}|(?:4[0-9]|5[1-5]|2[2-7]|35|6[0245])[0-9]{14}|3[47][0-9]{13}|62[0-9]{17})"
    r")(?![A-Za-z0-9_]|[.-][0-9])"
)
CALL_ME = re.compile(r"(?:[Cc]all|[Tt]ext|[Rr]each|[Rr]ing) (?:me|us)(?: back)? (?:on|at) (?P<value>[0-9]{7,15})\b")


def words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")


def is_personal(number: re.Match[str], field: str) -> bool:
    """Bare digits are as likely to be an order's, so they count only if nothing says so, and a card's must add up."""
    if plain := number["bare"] or number["national"]:
        before = number.string[max(0, number.start() - 32) : number.start()]
        digits = sum(map(str.isdecimal, plain))
        return not REFERENCE.search(before or field) and (10 <= digits <= 12 or (digits > 12 and _luhn(plain)))
    return not number["card"] or _luhn(re.sub(r"\D", "", number["card"]))


def _luhn(digits: str) -> bool:
    return sum(sum(divmod(int(digit) << (at % 2), 10)) for at, digit in enumerate(reversed(digits))) % 10 == 0
