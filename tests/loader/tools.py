import json

from latentpipes.order.hashing import key_of


def as_format_1(state):
    """What the first release would have saved at the same place."""
    content = json.loads(state["latentpipes"])
    position = {name: content[name] for name in ("epoch", "step", "done", "batch", "since")}
    later = ("records", "names", "packs", "origins", "order")
    data = {name: value for name, value in content["data"].items() if name not in later}
    check = f"{key_of(*position.values()) >> 32:08x}"
    return {"latentpipes": json.dumps({"version": 1, **position, "data": data, "check": check})}
