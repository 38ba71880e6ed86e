"""This module words the headings, types and values that every view of a `Refs` shows."""

import re
from typing import Any

from kernelext.model.refs import Block, Lane, Refs
from kernelext.model.sparse import values
from kernelext.support.wording import count, short_type

_ROLES = {"notebook": "from the notebook", "local": "", "state": "", "scalars": "prefetched"}


def heading(refs: Refs) -> str:
    return f"{count(len(refs.lanes), 'Ref')} · {count(len(refs.events), 'event')}"


def lane_type(lane: Lane) -> str:
    return short_type(lane.dtype, lane.shape)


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
