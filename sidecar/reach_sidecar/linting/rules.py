"""The rules that belong to no plugin, and their wording: what is wrong; the mend."""

from reach_sidecar.findings import Finding

RULES = {
    "duplicate-name": (
        "its name cannot be told from {other} ({place}); rename one",
        "名称与 {other}（{place}）无法区分；请重命名其中一个",
    ),
    "snake-case": (
        "the name is not snake_case; rename it, as in {name}",
        "名称不是 snake_case；请改名，例如 {name}",
    ),
    "undeclared-write": (
        "its name suggests a write, but it is not guarded as one; give it `effect: write` in the policy, or `read`",
        "名称像写操作，却没有按写操作保护；请在策略中为它设置 `effect: write`，或 `read`",
    ),
    "no-description": (
        "the model is given no description; say what it does, when to use it and when not, and what it returns",
        "模型看不到任何描述；请说明它做什么、何时使用、何时不用，以及返回什么",
    ),
    "when-to-use": (
        'the description does not say when to use it; add "Use it when ..."',
        "描述没有说明何时使用；请补充“当……时使用”",
    ),
    "when-not-to-use": (
        'the description does not say when not to use it; add "Do not use it for ...", and name the tool that fits',
        "描述没有说明何时不该使用；请补充“不要用于……”，并指出该用哪个工具",
    ),
    "retry-wording": (
        '"{words}" tells the model to retry, which stacks on the sidecar\'s retries; remove it',
        "“{words}”让模型重试，会与 sidecar 的重试叠加；请删去这句话",
    ),
    "return-values": (
        'the description does not say what comes back; add "Returns ...", with the fields and their values',
        "描述没有说明返回值；请补充“返回……”，列出字段及其取值",
    ),
    "look-alike": (
        "the description is much like that of {other} ({place}); say what sets them apart, or merge the tools",
        "描述与 {other}（{place}）过于相似；请写明两者的区别，或合并这两个工具",
    ),
    "parameter-examples": (
        '{name} has no example; end its description with one, as in "e.g. ..."',
        "参数 {name} 没有示例；请在它的描述中补充“例如……”",
    ),
    "additional-properties": (
        "{name} takes keys that the model makes up; list its properties, and add `additionalProperties: false`",
        "{name} 会接受模型编造的键；请列出全部属性，并加上 `additionalProperties: false`",
    ),
    "unbounded-number": (
        "{name} is a number with no bound; give it {keys}",
        "数值参数 {name} 没有界限；请设置 {keys}",
    ),
    "unbounded-list": (
        "{name} is a list of any length; give it `maxItems`",
        "列表参数 {name} 的长度没有上限；请设置 `maxItems`",
    ),
    "too-many-tools": (
        "{count} tools are over the {most} that a model chooses well from; merge some, or show it a shortlist",
        "共有 {count} 个工具，超过 {most} 个后模型容易选错；请合并工具，或只向模型提供候选子集",
    ),
    "timeout-sla": (
        "the timeout of {timeout:g}s is {times:.3g} times the sla; set it between {least:g}s and {most:g}s",
        "超时 {timeout:g}s 是 sla 的 {times:.3g} 倍；请设在 {least:g}s 到 {most:g}s 之间",
    ),
}


def found(rule: str, **values: object) -> Finding:
    en, zh = RULES[rule]
    return Finding(rule, en.format(**values), zh.format(**values))
