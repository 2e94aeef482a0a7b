class Trim:
    kind = "optimiser"
    rank = 30
