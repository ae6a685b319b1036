"""Rotary position embedding: any computation that mixes each column with its partner through tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.editor import as_function
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import head_parts, qk_norm, rope_in_place
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.rope_indexes import IndexCheck, column_index
from mfuse.fusion.patterns.rope_terms import Table, Term, Trace
from mfuse.ops import rotary
from mfuse.ops._layout import as_dtype

_WIDEST_HEAD = 1024
_REPORTED = "it has been reported already"


class _Rotation(NamedTuple):
    interleaved: bool
    cos: list[Term]  # for each rotated column
    sin: list[Term]  # with the factors that `rope` needs, which subtracts in the first column of a pair
    regroups: bool = False  # it reads its pairs in the other layout than it writes them
    start: int = 0  # the first rotated column


def _read_rotation(columns: list[tuple[Term, ...] | None]) -> _Rotation | None:
    width = len(columns)
    for interleaved in (False, True) if width and width % 2 == 0 else ():
        rotation = _Rotation(interleaved, [], [])
        for column, terms in enumerate(columns):
            partner = column ^ 1 if interleaved else (column + width // 2) % width
            by_column = {term.column: term for term in terms or () if term.table}
            if terms is None or len(terms) != 2 or by_column.keys() != {column, partner}:
                break
            crossing = by_column[partner]
            rotation.cos.append(by_column[column])
            rotation.sin.append(crossing._replace(factor=-crossing.factor) if column < partner else crossing)
        else:
            is_uniform = all(len({term.scale is None for term in terms}) == 1 for terms in (rotation.cos, rotation.sin))
            return rotation if is_uniform else None
    return None


def _regroup(x: Tensor, interleaved: bool) -> Tensor:
    """Brings the pairs from the other layout into this one."""
    return torch.unflatten(x, -1, (2, -1) if interleaved else (-1, 2)).mT.flatten(-2)


def _read_regrouping_rotation(columns: list[tuple[Term, ...] | None]) -> _Rotation | None:
    if len(columns) % 2 or any(terms is None or len(terms) != 2 for terms in columns):
        return None
    for interleaved in (False, True):
        positions = _regroup(torch.arange(len(columns), device="cpu"), interleaved).argsort().tolist()
        rotation = _read_rotation([tuple(t._replace(column=positions[t.column]) for t in ts or ()) for ts in columns])
        if rotation and rotation.interleaved == interleaved:
            return rotation._replace(regroups=True)
    return None


def _read_columns(columns: list[tuple[Term, ...] | None]) -> _Rotation | None:
    """A rotation of one run of columns, with the others passed through."""
    changed = [column for column, terms in enumerate(columns) if terms != (Term(column),)]
    start, stop = (changed[0], changed[-1] + 1) if changed else (0, 0)
    run = [
        terms and tuple(term._replace(column=term.column - start) for term in terms) for terms in columns[start:stop]
    ]
    if not run or any(not 0 <= term.column < len(run) for terms in run for term in terms or ()):
        return None
    rotation = _read_rotation(run) or _read_regrouping_rotation(run)
    # The kernel regroups only into halves. The other way, PyTorch regroups whole rows for it.
    if rotation is None or (rotation.regroups and rotation.interleaved and len(run) < len(columns)):
        return None
    return rotation._replace(start=start)


def _entries(tensor: Tensor, table: Table) -> Tensor:
    tensor = getattr(tensor, table.part) if table.part else tensor
    return tensor if table.axes == 1 else tensor.flatten(-table.axes)


def _is_ready(terms: list[Term], interleaved: bool, factor: float) -> int:
    """The table's width if the kernel can read it as it is, else 0."""
    table, width = terms[0].table, len(terms)
    assert table is not None
    if any(term.table != table or term.factor != factor or term.scale for term in terms):
        return 0
    size = shape(table.node)[-table.axes :].numel()
    per_pair = [column // 2 if interleaved else column % (width // 2) for column in range(width)]
    wanted = {width: list(range(width)), width // 2: per_pair}.get(size)
    return size if [term.entry for term in terms] == wanted else 0


def _gatherer(terms: list[Term], tables: list[Table]) -> Callable[[Sequence[Tensor]], Tensor]:
    """Builds a table with an entry per column out of the model's, which are small."""
    starts = [sum(shape(table.node)[-table.axes :].numel() for table in tables[:index]) for index in range(len(tables))]
    indexes = [starts[tables.index(term.table)] + term.entry for term in terms]  # type: ignore[arg-type]

    @functools.cache
    def on(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            factors = torch.tensor([term.factor for term in terms], dtype=dtype, device=device)
            return torch.tensor(indexes, device=device), factors

    def gather(entries: Sequence[Tensor]) -> Tensor:
        leading = torch.broadcast_shapes(*(table.shape[:-1] for table in entries))
        index, factors = on(entries[0].device, torch.promote_types(entries[0].dtype, torch.float32))
        return torch.cat([table.expand(*leading, -1) for table in entries], -1).index_select(-1, index) * factors

    if not any(term.scale for term in terms):
        return gather
    scales = _gatherer([Term(term.column, 1.0, *term.scale) for term in terms if term.scale], tables)
    return lambda entries: gather(entries) * scales(entries)


def _describe(rotation: _Rotation, head_size: int) -> str:
    layout = ("interleaved" if rotation.interleaved else "half-split") + ", regrouped" * rotation.regroups
    start, width = rotation.start, len(rotation.cos)
    if width == head_size:
        return layout
    if start and start + width < head_size:
        return f"{layout}, {width} columns from {start}"
    return f"{layout}, {'last' if start else 'first'} {width} columns"


def _axis_of_heads(tables: list[Table]) -> int | None:
    """For an `x` of four axes: 1 or 2, whichever the tables are constant along."""
    leading = [(1, 1, *shape(table.node)[: -table.axes]) for table in tables]
    return next((axis for axis in (1, 2) if all(nodes.equal(sizes[axis - 3], 1) for sizes in leading)), None)


def _replace(context: Context, x: Node, region: list[Node], rotation: _Rotation) -> None:
    result, width, interleaved = region[-1], len(rotation.cos), rotation.interleaved
    terms = rotation.cos + rotation.sin
    tables = list(dict.fromkeys([t.table for t in terms if t.table] + [t.scale[0] for t in terms if t.scale]))
    anchor = next(node for node in region if op(node).name in ("mul", "addcmul"))
    if any(value(table.node).requires_grad for table in tables):
        context.skip("rope", anchor, "its tables are learned, and the kernel gives them no gradient")
        return
    clockwise = rotation.sin[0].factor == -1
    table_width = _is_ready(rotation.cos, interleaved, 1)
    ready = table_width == _is_ready(rotation.sin, interleaved, -1 if clockwise else 1) != 0
    positions = [tables.index(terms[0].table) for terms in (rotation.cos, rotation.sin)]  # type: ignore[arg-type]
    gatherers = [] if ready else [_gatherer(terms, tables) for terms in (rotation.cos, rotation.sin)]
    dtype = nodes.needed_dtype(result)
    # `x` may be beyond fp16's range where the result is not.
    working = nodes.dtype(x) if dtype == torch.float16 and nodes.dtype(x).itemsize > 2 else dtype
    site = context.site("rope", _describe(rotation, int(shape(x)[-1])), anchor)
    regroups_first = rotation.regroups and interleaved
    pairs = rotary.Pairs(width, interleaved, clockwise and ready, rotation.start, rotation.regroups and not interleaved)

    def cos_and_sin(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        entries = [_entries(tensor, table) for tensor, table in zip(tensors, tables, strict=True)]
        cos, sin = [entries[x_index] for x_index in positions] if ready else [gather(entries) for gather in gatherers]
        return cos, sin

    def operands(x: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor, rotary.Pairs]:
        x = _regroup(x.to(working), interleaved) if regroups_first else as_dtype(x, working)
        return x, *cos_and_sin(*tensors), pairs

    def fused_rope(x: Tensor, *tensors: Tensor, may_overwrite: bool = False) -> Tensor:
        out, choice = rotary.rotate(*operands(x, *tensors), may_overwrite)
        site.ran(choice)
        return as_dtype(out, dtype)

    function: Callable[..., Tensor] = fused_rope
    arguments: Sequence[Any] = (x, *(table.node for table in tables))
    if indexes := list(dict.fromkeys(filter(None, map(column_index, region)))):
        sources = sorted({source for node in region for source in node.all_input_nodes}.difference(region))
        holds, as_written = IndexCheck(indexes), as_function(sources, region, [result])
        written_dtype = nodes.dtype(x)

        def checked_rope(arguments: Any, indexes: Any, sources: Any, x_index: int = sources.index(x)) -> Tensor:
            if holds(indexes):
                return fused_rope(*arguments)
            site.skip("its index buffer differs from the one that it was captured with")
            given = [source.to(written_dtype) if at == x_index else source for at, source in enumerate(sources)]
            return as_written(*given)[0].to(dtype)

        function, arguments = checked_rope, (arguments, indexes, sources)
    fused = context.call(result, function, arguments, value(result).to(dtype), {x: working}, module=site.module)
    if function is fused_rope:
        fused.meta[nodes.ROW_WISE] = nodes.RowWise(ignores_positions=False)
    if function is fused_rope and ready and not any(table.part for table in tables):
        fused.meta[nodes.PLAIN_FORM] = nodes.PlainForm(
            lambda *given: rotary.reference(*operands(*given)).to(dtype), site
        )
    if function is fused_rope and not regroups_first and nodes.rank(x) == 4 and (heads := _axis_of_heads(tables)):
        fused.meta[qk_norm.OFFER] = qk_norm.SharedRope(pairs, cos_and_sin, table_width if ready else width, heads, site)
    if function is fused_rope and width < shape(x)[-1] and nodes.dtype(x) == dtype:
        fused.meta[rope_in_place.OFFER] = True
    context.replace_fused(result, fused)


def _fuse_from(context: Context, x: Node) -> None:
    trace = Trace(x)
    for result in sorted(trace.values, reverse=True):
        if not nodes.is_float(result) or not nodes.same_shape(shape(result), shape(x)):
            continue
        rotation = _read_columns(trace.terms(result))
        region = nodes.between(x, result, trace.values)
        if (
            rotation
            and nodes.is_private(region)
            and not evaluate.adds_rounding(x, list(filter(nodes.is_float, region)))
        ):
            _replace(context, x, region, rotation)
            if not _torch.fx.is_erased(result):
                for node in region:
                    node.meta[nodes.FROZEN] = _REPORTED
            return


def _may_pair_columns(user: Node) -> bool:
    moves_them = nodes.is_rearrangement(user) or op(user).name in ("roll", "view_as_complex") or column_index(user)
    return bool(moves_them) or nodes.is_cast(user)


def fuse_ropes(context: Context) -> None:
    head_parts.join_shared_heads(context)  # first, so that a shared key is rotated into the dtype that it is joined in
    for x in context.each():
        if not nodes.is_float(x) or nodes.rank(x) < 3 or not isinstance(shape(x)[-1], int):
            continue
        if 2 <= shape(x)[-1] <= _WIDEST_HEAD and any(map(_may_pair_columns, x.users)):
            _fuse_from(context, x)
    for node in context.each():
        if node.meta.get(nodes.FROZEN) is _REPORTED:  # Inductor may still take it
            del node.meta[nodes.FROZEN]
