"""JSON changed by its structure. Changed by its bytes, it is seldom JSON any more."""

import copy
import json


def mutated(value, program, scalars, keys):
    """A copy after one edit for each four bytes of `program`: where, what to do there, and with what."""
    root = [copy.deepcopy(value)]
    for at in range(0, min(len(program), 48) - 3, 4):
        high, low, action, choice = program[at : at + 4]
        spots = list(_spots(root))
        holder, key = spots[(high * 256 + low) % len(spots)]
        other_holder, other_key = spots[choice * len(spots) // 256]
        other, scalar = (json.loads(json.dumps(v)) for v in (other_holder[other_key], scalars[choice % len(scalars)]))
        match action % 7:
            case 0:
                holder[key] = scalar
            case 1:
                holder[key] = other
            case 2 if holder is not root:
                del holder[key]
            case 3 if isinstance(holder, list) and holder is not root:
                holder.insert(choice % (len(holder) + 1), copy.deepcopy(holder[key]))
            case 4 if isinstance(holder, list) and holder is not root:
                holder.insert(choice % len(holder), holder.pop(key))
            case 5 if isinstance(holder[key], dict):
                holder[key][keys[action // 7 % len(keys)]] = scalar
            case 6:
                holder[key] = json.dumps(holder[key])
    return root[0]


def _spots(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _spots(holder[key])
