from reach_sidecar.api import OrderResults, hookimpl


class Pairing:
    """Puts tool results in the order of their calls, for servers that pair the two by position."""

    kind = "optimiser"
    rank = 35

    @hookimpl
    def edit_request(self, settings: object) -> list[OrderResults]:
        return [OrderResults()] if settings else []
