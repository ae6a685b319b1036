"""Captures attention that is called for each piece of a packed row, as vision towers do for each image.

    pieces = [x.split(lengths.tolist(), 2) for x in (q, k, v)]
    out = torch.cat([attend(*each) for each in zip(*pieces)], 1)

No graph can hold that as it stands, since values decide how many pieces there are, and how long. But it is one
attention with boundaries, if:

1. The source uses the lengths and the lists of pieces for nothing else (flow.py), so nothing sees their number.
2. The loop changes no Python object, so each piece is treated like the next.
3. It can be traced for a piece whose length is unknown, but over 1, and so it decides nothing from a length. It is also
   traced for a piece of one token, and for the whole row (recognition.py).
4. All three get the same SDPA along the axis that was split, and nothing else but new axis orders (proof.py).

The graph keeps the third trace, with a node in SDPA's place that calls it for each piece.
patterns/library_attention/pieces.py puts our kernel there. If a step fails, the block is traced again as it is written.
"""
