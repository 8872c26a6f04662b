"""Reference sum of an embedding's gradient into the rows of its weight's gradient."""

import torch


def add_rows(table: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor, padding_id: int | None) -> None:
    """Add rows [T, H] to table [V, H] at ids [T], except at `padding_id`. An id's rows are summed first, in float32."""
    ordered = ids.sort().values
    # Each sum goes to the first of its id's places in sorted order. Its other places then add only zeros.
    sums = torch.ops.aten.embedding_dense_backward(rows.float(), torch.searchsorted(ordered, ids), len(ids), -1, False)
    if padding_id is not None:
        sums.masked_fill_((ordered == padding_id)[:, None], 0.0)
    table.index_add_(0, ordered, sums.to(table.dtype))
