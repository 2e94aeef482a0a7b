from reach_sidecar import api


class Blocklist:
    """Refuses a call whose arguments contain a listed word."""

    kind = "guard"
    rank = 35  # After validate, so it sees the arguments as they will be sent.

    class Settings(api.Settings, frozen=True):
        words: tuple[str, ...] = ()

    @api.hookimpl
    def judge(self, call: api.Call, settings: Settings) -> api.Refuse | None:
        if call.flaw:
            return api.Refuse(api.Refusal("invalid_arguments", f"Not run: {call.flaw}.", call.flaw))
        text = api.jsontext.as_text(call.arguments).casefold()
        for word in settings.words:
            if word.casefold() in text:
                message = f"The arguments must not contain {word!r}. Make the call without it."
                return api.Refuse(api.Refusal("forbidden", message, reason="a listed word"))
        return None
