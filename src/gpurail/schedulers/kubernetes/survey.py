"""What a cluster offers, as far as this user may see it."""

import contextlib
from typing import NamedTuple

from gpurail.schedulers.kubernetes.client import DRA, Client, Json, RefusedError

QUEUES = {"kueue": "kueue.x-k8s.io", "kai": "scheduling.run.ai"}


class Survey(NamedTuple):
    """None is what could not be seen."""

    nodes: list[Json] | None = None
    classes: list[Json] | None = None
    queues: list[str] | None = None

    def has_class(self, name: str) -> bool:
        return any(each["metadata"]["name"] == name for each in self.classes or ())

    def offering(self, resource: str) -> list[Json]:
        return [node for node in self.nodes or () if count_of(node, resource)]


def count_of(node: Json, resource: str) -> int:
    text = node.get("status", {}).get("allocatable", {}).get(resource, "")
    return int(text) if text.isdecimal() else 0


def survey(client: Client) -> Survey:
    found = Survey()
    with contextlib.suppress(RefusedError):
        found = found._replace(nodes=client.items("/api/v1/nodes"))
    with contextlib.suppress(RefusedError):
        found = found._replace(classes=client.items(f"{DRA}/deviceclasses"))
    with contextlib.suppress(RefusedError):
        groups = {each["name"] for each in (client.get("/apis") or {}).get("groups", ())}
        found = found._replace(queues=[name for name, api in QUEUES.items() if api in groups])
    return found
