"""What kind of CPU this is."""

from __future__ import annotations

import functools
import platform
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cpu:
    """A CPU as Linux describes it. Elsewhere only its name is known."""

    name: str
    vendor: str = ""
    features: frozenset[str] = frozenset()

    @property
    def has_bfloat16(self) -> bool:
        return bool(self.features & {"avx512_bf16", "amx_bf16", "bf16"})


@functools.lru_cache(maxsize=None)
def this_cpu() -> Cpu:
    source = Path("/proc/cpuinfo")
    text = source.read_text(errors="replace") if source.exists() else ""
    fields = dict(re.findall(r"^(\w[\w ]*?)\s*: *(.*)$", text, re.MULTILINE))
    features = fields.get("flags") or fields.get("Features", "")
    name = fields.get("model name") or platform.machine()
    return Cpu(name, fields.get("vendor_id", ""), frozenset(features.split()))
