class Router:
    kind = "optimiser"
    rank = 30
