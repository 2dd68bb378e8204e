"""What the processor multiplies in, which decides the formats and the peers' settings."""

from pathlib import Path

_FLAGS = set(Path("/proc/cpuinfo").read_text().split())

# Of the dense layers. bf16 is timed only where the processor multiplies in it.
FORMATS = ["fp32", "int8", *(["bf16"] if _FLAGS & {"avx512_bf16", "bf16"} else [])]

# x86's product of bytes saturates without VNNI. Each peer then advises 7 bits on one side, which is no slower.
NEEDS_7_BITS = "avx2" in _FLAGS and not _FLAGS & {"avx512_vnni", "avx_vnni"}
