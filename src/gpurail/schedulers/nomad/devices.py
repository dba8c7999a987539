"""Rules about GPUs as a `device` block."""

from collections.abc import Sequence

from gpurail.base.units import MIB
from gpurail.placement.constraints import Constraint
from gpurail.schedulers import models
from gpurail.schedulers.container import Json
from gpurail.schedulers.order import Order

_ORDERS = ("<", "<=", ">", ">=")


def device(order: Order, groups: Sequence[Json] | None) -> Json:
    """`groups` are the nodes' own, where this user may see them."""
    if order.fraction:
        raise order.refuse("a fraction of a GPU", "Ask for --gpus 1")
    gpus = [each for each in groups or () if each["Type"] == "gpu"]
    vendor = order.settle_vendor(gpus[0]["Vendor"] if gpus else "nvidia")
    gpus = [each for each in gpus if each["Vendor"] == vendor]
    name = order.profile.gpu_resource or f"{vendor}/gpu"
    if (
        groups is not None
        and not order.profile.gpu_resource
        and all(len(each["Instances"]) < order.gpus for each in gpus)
    ):
        order.notes.append(
            f"warning: no node has {order.gpus} of {name} now, so it waits for one to join"
        )
    rules = {rule: found for rule in order.requirements if (found := _condition(rule))}
    order.unsettled = [rule for rule in order.unsettled if rule not in rules]
    constraints, offers = (
        list(rules.values()),
        order.offers(sorted({each["Name"] for each in gpus})),
    )
    if rest := [
        rule for rule in order.unsettled if any(each.meets(rule) is not None for each in offers)
    ]:
        names = order.narrow(offers, rest)
        if len(names) == 1 and name.count("/") == 1:
            name += f"/{names[0]}"
        elif names:
            constraints.append(_block("${device.model}", "set_contains_any", ",".join(names)))
    liked = {rule: found for rule in order.preferences if (found := _condition(rule))}
    order.preferences = [rule for rule in order.preferences if rule not in liked]
    affinities = [found | {"Weight": rule.weight} for rule, found in liked.items()]
    parts = {"Constraints": constraints, "Affinities": affinities}
    return {"Name": name, "Count": order.gpus} | {key: each for key, each in parts.items() if each}


def _condition(rule: Constraint) -> Json | None:
    """By the attributes of NVIDIA's plugin."""
    if pattern := models.pattern(rule):
        return _block("${device.model}", "regexp", pattern)
    if rule.operator not in _ORDERS:
        return None
    if rule.attribute in ("memory", "free_memory"):
        return _block("${device.attr.memory}", rule.operator, f"{rule.values[0] / MIB:.12g} MiB")
    if rule.attribute == "power_limit":
        return _block("${device.attr.power}", rule.operator, f"{rule.values[0]:g} W")
    if rule.attribute == "driver":
        sign, version = models.version_bound(rule)
        return _block("${device.attr.driver_version}", "version", f"{sign} {version}")
    return None


def _block(attribute: str, operator: str, value: str) -> Json:
    return {"LTarget": attribute, "Operand": operator, "RTarget": value}
