"""Names the rows and columns of a checkpoint's tensors that one rank holds."""

from collections.abc import Iterable

from kvrelay.graph import ops


def weight(
    name: str, *shape: int, rows: Iterable[range] | None = None, columns: range | None = None
) -> ops.Weight:
    """Returns these rows and columns of a checkpoint's tensor, which has this whole shape."""
    row_ranges = None if rows is None else tuple(part for part in rows if part)
    has_all_rows = row_ranges == (range(shape[0]),)
    has_all_columns = columns == range(shape[-1])
    return ops.Weight(
        name,
        shape,
        rows=None if has_all_rows else row_ranges,
        columns=None if has_all_columns else columns,
    )


def projection(
    module: str,
    outputs: int,
    inputs: int,
    *,
    rows: Iterable[range] | None = None,
    bias: bool = False,
) -> ops.Projection:
    """Returns a linear module's weight and bias, or the `rows` of them that this rank holds."""
    matrix = weight(f"{module}.weight", outputs, inputs, rows=rows)
    bias_vector = weight(f"{module}.bias", outputs, rows=matrix.rows) if bias else None
    return ops.Projection(matrix, bias_vector)


def head_rows(heads: range, head_dim: int) -> range:
    """Returns the rows that belong to these heads, where the heads lie one after another."""
    return range(heads.start * head_dim, heads.stop * head_dim)


def shifted(rows: range, offset: int) -> range:
    return range(rows.start + offset, rows.stop + offset)


def deinterleaved_rows(start: int, count: int) -> list[range]:
    """Returns the even rows and then the odd ones.

    `ops.Rope` pairs the first half of a vector with the second. In this order, that gives the
    pairs of a checkpoint whose RoPE rotates neighbours.
    """
    return [range(start, start + count, 2), range(start + 1, start + count, 2)]
