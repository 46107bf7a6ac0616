"""How far the proxy's shutdown has come."""

import asyncio
from dataclasses import dataclass, field


@dataclass(slots=True)
class Drain:
    begun: bool = False
    cut_off: bool = False  # its time has run out, and requests are being ended
    done: asyncio.Event = field(default_factory=asyncio.Event)
