"""The path of a request: its route, then one flow for each kind of traffic, all through the same chain."""
