"""Names the fleet's members. A backend keeps its name for as long as it stays, whatever others do."""

import itertools
from collections.abc import Mapping

from sidecar.fleet.sources import Identity, Member, Source


def name_members(sources: Mapping[str, Source], present: Mapping[str, Identity]) -> dict[str, Member]:
    """`sources` are by their entry's name: the given one, or else that of its position."""
    wanted = [(entry, member) for entry, source in sources.items() for member in source.members()]
    named: dict[int, str] = {
        index: entry for index, (entry, each) in enumerate(wanted) if each.settings.name and not each.address
    }
    taken = set(named.values())

    def give(index: int, name: str) -> None:
        if index not in named and name not in taken:
            named[index] = name
            taken.add(name)

    for index, (entry, member) in enumerate(wanted):
        if member.name:
            give(index, member.name)
            give(index, f"{member.name}.{entry}")  # two entries can list one pod, on different ports
    by_identity: dict[Identity, list[str]] = {}
    for name, identity in present.items():
        by_identity.setdefault(identity, []).append(name)
    for index, (_, member) in enumerate(wanted):
        for name in by_identity.get(member.identity, ()):
            give(index, name)
    for index, (entry, member) in enumerate(wanted):
        if not member.address:
            give(index, entry)
    for index, (_, member) in enumerate(wanted):
        # Numbers reveal no address, and reusing them keeps the metrics' labels few.
        numbered = (f"{member.settings.name or 'backend'}-{number}" for number in itertools.count(1))
        while index not in named:
            if (name := next(numbered)) not in present:
                give(index, name)
    return {named[index]: member for index, (_, member) in enumerate(wanted)}
