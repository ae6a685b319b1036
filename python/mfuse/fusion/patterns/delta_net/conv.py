"""A short depthwise causal `conv1d` of channels-last rows, with the SiLU and the cut into q, k and v that follow it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse._runtime import abi
from mfuse.fusion.graph import evaluate, formulas, nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.graph.spellings import RESHAPES
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.delta_net.fused_conv import FusedConv
from mfuse.fusion.patterns.delta_net.library_conv import LibraryConv
from mfuse.fusion.patterns.delta_net.operands import is_plain
from mfuse.ops.delta import conv

KIND = "convolution"
_CONV = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_PAD = {"input": None, "pad": (), "mode": "constant", "value": None}
_SWAP = [0, 2, 1]  # between [batch, channels, length] and [batch, length, channels]


class _Input(NamedTuple):
    """Before the paddings, transpositions and copies that the kernel needs none of."""

    x: Node
    time_axis: int
    paddings: list[Node]
    padding: Any  # before the first token, in all


@dataclasses.dataclass
class Convolution:
    call: Node
    has_silu: bool
    result: Node
    is_channels_last: bool  # of the result's axes
    dtype: torch.dtype  # that the kernel reads and writes
    parts: dict[Node, int]  # the pieces of the result, or the result alone; each with the width of its unit heads, or 0


def _arguments(node: Node, defaults: dict[str, Any]) -> dict[str, Any]:
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _operands(call: Node) -> dict[str, Any]:
    """As `conv1d` names them, and a library's `documents`. Also the `time_axis`, and the node of the `result`."""
    if (library := LibraryConv.of(call)) is None:
        return _arguments(call, _CONV) | {"documents": None, "time_axis": 2, "result": call}
    spelling = library.spelling
    given: Any = dict(
        zip(("input", "weight", "bias", "documents"), map(call.kwargs.get, spelling.operands), strict=True)
    )
    result = nodes.only_user(call) if spelling.is_pair else call
    padding = int(shape(given["weight"])[-1]) - 1
    return {**_CONV, **given, "padding": padding, "time_axis": spelling.time_axis, "result": result}


def _single(option: Any) -> Any:
    return option[0] if isinstance(option, list | tuple) and len(option) == 1 else option


def _left_padding(node: Node, time_axis: int) -> int | None:
    """The zeros that it puts before the tokens, if that is all it does."""
    if node.op != "call_function" or not nodes.is_native(node) or nodes.name_of(node) != "pad":
        return None
    given = _arguments(node, _PAD)
    if nodes.FROZEN in node.meta or given["mode"] != "constant" or given["value"] or isinstance(given["pad"], Node):
        return None
    sizes = dict(enumerate(given["pad"]))  # two for each axis, from the last
    left = sizes.pop(2 * (2 - time_axis), 0)
    return left if type(left) is int and left >= 0 and all(size == 0 for size in sizes.values()) else None


def _input_of(call: Node) -> _Input:
    given, is_plain_conv = _operands(call), call.target is torch.conv1d
    x, time_axis, paddings, padding = given["input"], given["time_axis"], list[Node](), _single(given["padding"])
    padding = 0 if padding == "valid" else padding
    while type(padding) is int:
        if is_plain_conv and (left := _left_padding(x, time_axis)) is not None:
            x, paddings, padding = _arguments(x, _PAD)["input"], [*paddings, x], padding + left
        elif nodes.permutation(x) == _SWAP:
            x, time_axis = op(x).x, 3 - time_axis
        elif op(x).name == "contiguous" or (nodes.is_cast(x) and not _is_lossier(x, nodes.dtype(given["result"]))):
            x = op(x).x
        else:
            break
    return _Input(x, time_axis, paddings, padding)


def _is_lossier(node: Node, *ends: torch.dtype) -> bool:
    return evaluate.is_lossier(nodes.dtype(node), *ends)


def _keeps_the_first_tokens(node: Node, time_axis: int, length: Any) -> bool:
    """Whether it cuts nothing away but tokens after the first `length`."""
    call, source = op(node), op(node).x
    if call.name == "narrow":
        starts = {call.dim % 3: call.start} if isinstance(call.dim, int) else {0: 1}
    else:
        items = list(call.index) if isinstance(call.index, tuple) else [call.index]
        if Ellipsis in items:
            items[items.index(Ellipsis) : items.index(Ellipsis) + 1] = [slice(None)] * (4 - len(items))
        if not all(isinstance(item, slice) and item.step in (None, 1) for item in items):
            return False
        starts = {axis: item.start for axis, item in enumerate(items)}
    if nodes.same_shape(shape(node), shape(source)):
        return True
    wanted = [length if axis == time_axis else size for axis, size in enumerate(shape(source))]
    return starts.get(time_axis) in (None, 0) and nodes.same_shape(shape(node), wanted)


def _silu_from(x: Node) -> list[Node] | None:
    """The longest region that is the SiLU of `x`, however it is spelled, and takes all of its uses."""
    members = [x]
    for node in nodes.reachable([x], lambda n: (u for u in n.users if op(u).name in evaluate.ELEMENTWISE))[1:]:
        is_known = all(each in members or evaluate.scalar(each) is not None for each in node.all_input_nodes)
        if is_known and nodes.is_float(node) and (op(node).name != "to" or nodes.is_cast(node)):
            members.append(node)
    for end in reversed(members[1:]):
        region = nodes.between(x, end, members)
        if nodes.is_private([x, *region]) and not evaluate.adds_rounding(x, region):
            found = formulas.read(region, {x: formulas.X})
            if formulas.name_of_activation(found, formulas.tolerance(x, end)) == "silu":
                return region
    return None


def _follow(call: Node, length: Any) -> tuple[list[Node], bool, int]:
    """The nodes that the kernel can do the work of, whether a SiLU is among them, and the last one's time axis."""
    given, library = _operands(call), LibraryConv.of(call)
    chain, has_silu, time_axis = [given["result"]], library is not None and library.has_silu, given["time_axis"]
    while True:
        last, user = chain[-1], nodes.only_user(chain[-1])
        name = op(user).name
        if user and nodes.permutation(user) == _SWAP:
            time_axis = 3 - time_axis
        elif user and name in ("getitem", "narrow"):
            if not _keeps_the_first_tokens(user, time_axis, length):
                return chain, has_silu, time_axis
        elif not has_silu and (region := _silu_from(last)):
            chain, has_silu = chain + region, True
            continue
        elif not user or not (name == "contiguous" or (nodes.is_cast(user) and is_plain(user))):
            return chain, has_silu, time_axis
        chain.append(user)


def _pieces(whole: Node) -> list[Node] | None:
    """Those that it is cut into, from left to right, if they tile it and nothing else uses it."""
    users = [part for user in whole.users for part in (user.users if op(user).name in ("split", "chunk") else [user])]
    ranges = {part: found[1:] for part in users if (found := nodes.column_range(part)) and found[0] is whole}
    pieces = sorted(ranges, key=ranges.__getitem__)
    edges = [0, *(ranges[piece][1] for piece in pieces)]
    tiles = [ranges[piece][0] for piece in pieces] == edges[:-1] and nodes.equal(edges[-1], shape(whole)[-1])
    return pieces if tiles and len(users) == len(pieces) <= abi.MOST_CONV_PARTS else None


def _widths(parts: Sequence[Node]) -> tuple[int, ...]:
    return tuple(int(shape(part)[-1]) for part in parts)


def read(call: Node, *, feeds_a_rule: bool) -> Convolution | str | None:
    """Or why the kernel cannot take it. None if it is not the kind of convolution that the kernel is for."""
    given, library = _operands(call), LibraryConv.of(call)
    weight, bias, out, documents = given["weight"], given["bias"], given["result"], given["documents"]
    if not is_plain(out, given["input"], weight, *filter(None, [bias])) or nodes.rank(out) != 3:
        return None
    channels, *inputs, taps = map(int, shape(weight))
    if inputs not in ([], [1]) or not nodes.equal(shape(given["input"])[3 - given["time_axis"]], channels):
        return None
    x, input_axis, _, padding = _input_of(call)
    if padding == 0 and taps > 1:  # a step of decoding, whose earlier tokens come from a cache
        return None
    if frozen := call.meta.get(nodes.FROZEN) or out.meta.get(nodes.FROZEN):
        return str(frozen)
    if library and documents and library.spelling.has_an_id_for_each_token and documents.op != "placeholder":
        return f"each layer would wait for the GPU to read a {library.spelling.documents} of its own. Pass one to all"
    if (_single(given["stride"]), _single(given["dilation"])) != (1, 1):
        return "its convolution has a stride or a dilation"
    chain, has_silu, time_axis = _follow(call, shape(x)[input_axis])
    result = chain[-1]
    if padding != taps - 1 or not nodes.equal(shape(result)[time_axis], shape(x)[input_axis]):
        return "its convolution is not causal, or has a result of another length than its input"
    # Channels that lie first in memory have to be transposed, which a rule would need done anyway.
    if not is_plain(x, result) or not (feeds_a_rule or nodes.equal(value(x).stride(3 - input_axis), 1)):
        return None
    dtype = torch.promote_types(nodes.dtype(x), nodes.dtype(result))
    dtype = nodes.dtype(out) if nodes.dtype(out).itemsize < dtype.itemsize else dtype
    if any(_is_lossier(node, dtype, nodes.dtype(out), nodes.dtype(result)) for node in chain):
        return "its convolution's result is rounded to a narrower dtype, and widened again"
    if reason := conv.obstacle(dtype, taps, (channels,)):
        return reason
    pieces = _pieces(result) if time_axis == 1 else None
    parts = pieces if pieces and not conv.obstacle(dtype, taps, _widths(pieces)) else [result]
    return Convolution(call, has_silu, result, time_axis == 1, dtype, dict.fromkeys(parts, 0))


def _path_to_part(heads: Node) -> list[Node]:
    """Back from a tensor of heads through reshapes, copies and widening casts that nothing else uses."""
    path = [heads]
    while len(path[-1].users) == 1:
        call = op(path[-1])
        widens = nodes.is_cast(path[-1]) and nodes.dtype(path[-1]) == torch.float32
        if not (call.name in RESHAPES or call.name == "contiguous" or widens):
            break
        path.append(call.x)
    return path


def take_over_norms(context: Context, convolutions: Sequence[Convolution], operands: Sequence[Node]) -> bool:
    """Has the convolutions normalise the heads of all these operands, or of none. Each must have one use."""
    found = []
    for heads in operands:
        path, width = _path_to_part(heads), int(shape(heads)[-1])
        part, owner = next(((n, each) for n in path for each in convolutions if n in each.parts), (heads, None))
        if owner is None or not owner.is_channels_last or len(part.users) > 1:
            return False
        if int(shape(part)[-1]) % width or not conv.can_normalize(owner.dtype, width):
            return False
        found.append((owner, part, width, path[: path.index(part) + 1]))
    for owner, part, width, changed in found:
        owner.parts[part] = width
        context.forget_originals(changed)
    return True


def replace(context: Context, found: Convolution) -> None:
    given, result, parts = _operands(found.call), found.result, list(found.parts)
    out_dtype, channels = nodes.dtype(result), int(shape(given["weight"])[0])
    widths = _widths(parts) if found.is_channels_last else (channels,)
    spec = conv.Spec(widths, tuple(found.parts.values()), found.has_silu)
    steps = {"causal convolution": True, "silu": spec.silu, "L2 norm": any(spec.head_widths)}
    steps["restarts"] = given["documents"] is not None
    site = context.site(KIND, " + ".join(name for name, is_done in steps.items() if is_done), found.call, result)
    fused_conv = FusedConv(spec, found.dtype, LibraryConv.of(found.call), site)

    def fused_convolution(*tensors: Any) -> tuple[Tensor, ...]:
        return tuple(out.to(out_dtype) for out in fused_conv.run(*tensors))

    x, time_axis, paddings, _ = _input_of(found.call)  # anew: it may have been another convolution's result
    x = x if time_axis == 1 else context.splice(result, lambda each: each.transpose(1, 2), x)
    examples = tuple(value(x).new_empty((*shape(x)[:2], width), dtype=out_dtype) for width in widths)
    tensors = x, given["weight"], given["bias"], given["documents"]
    fused = context.call(result, fused_convolution, tensors, examples, module=site.module)
    fused.meta[nodes.GAP] = fused_conv.gap, site.source
    for index, part in enumerate(parts):
        new = context.item(fused, index)
        if not found.is_channels_last:
            new = context.splice(result, lambda each: each.transpose(1, 2), new)
        context.replace_fused(part, new)
    for unread in (given["result"], found.call, *paddings):
        context.prune(unread)
