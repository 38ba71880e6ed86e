"""What every view of a timeline calls things, and the colours of its lines."""

import re
from itertools import cycle
from typing import Any

from kernelext.layouts import values
from kernelext.model import Place
from kernelext.model.refs import Block, Lane, Refs
from kernelext.views.colours import PALETTE
from kernelext.views.receipts import count

_ROLES = {"notebook": "from the notebook", "local": "", "state": "", "scalars": "prefetched"}


def heading(refs: Refs) -> str:
    return f"{count(len(refs.lanes), 'Ref')} · {count(len(refs.events), 'event')}"


def lane_type(lane: Lane) -> str:
    dtype = re.sub(
        r"^(b?f)loat|^(u)int|^(i)nt|^(c)omplex", lambda m: m[m.lastindex or 0], lane.dtype
    )
    return f"{dtype}[{','.join(map(str, lane.shape))}]"


def lane_role(lane: Lane) -> str:
    return _ROLES.get(lane.role, lane.role)


def block_text(block: Block) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in block) or '...'}]"


def full(value: Any) -> str:
    return f"key {value['key'].tolist()}" if value.dtype.names else values.full(value)


def brief(value: Any) -> str:
    if value.dtype.names:
        return f"…{int(value['key'][-1]) % 0x10000:04x}"
    if value.dtype.kind in "iu" and abs(int(value)) < 10**7:
        return str(value)
    return re.sub(r"e\+?(-?)0?", r"e\1", values.brief(value))


def line_colours(refs: Refs) -> dict[Place, str]:
    places = {origin.places[-1] for origin in refs.origins if origin.places}
    return dict(zip(sorted(places), cycle(PALETTE)))
