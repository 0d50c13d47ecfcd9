"""`model.size`: one width decides the depth, the heads and the batch."""

from typing import Any

from quillax.config.settings import Setting, Size
from quillax.errors import InputError

SIZE = Setting(
    "size", Size, None, "A width, from which the layers, heads, MLP and batch size follow."
)

# The widths that a sweep tries: 16, 24, 32, 40, 48, 64, ... Each about doubles the parameters.
LADDER = (16, 24, *(step * 2**power for power in range(3, 12) for step in (4, 5, 6)), 16_384)


def shape_for(size: Any) -> dict[str, Any]:
    """The depth follows published models: 12 layers at width 768, and 23 at 2,048."""
    if (width := SIZE.check(size, "model.")) % 8:
        raise InputError(f"model.size cannot be {width}. Use a multiple of 8.")
    # Heads grow with the square root of the width: 32 from width 128, and 128 from 2,048.
    head_dims = [dim for dim in (16, 32, 64, 128) if width % dim == 0 and dim**2 <= 8 * width]
    return {
        "width": width,
        "layers": max(2, round(width ** (2 / 3) / 7)),
        "heads": width // max(head_dims, default=8),
        "kv_heads": None,
        "head_dim": None,
        "mlp_ratio": 3.0,
    }


def batch_size_for(width: int, row_length: int) -> int:
    """About a thousand tokens up to width 64, and 200,000 at 2,048, in a round number of rows."""
    rows = max(1.0, 1024 * max(1, width / 64) ** 1.5 / row_length)
    unit = 2 ** max(0, int(rows).bit_length() - 3)  # Keeps three significant bits.
    return unit * round(rows / unit)
