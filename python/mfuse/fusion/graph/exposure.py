"""Results that the graph goes on to use, as when a block returns its residual stream beside its output.

The caller may hook such a tensor, or ask for its gradient, so all of that gradient must pass through it. A fused op
that made both it and what follows from it would take a short cut, and so would a tape.
"""

from mfuse.fusion.graph import nodes, spellings
from mfuse.fusion.graph.editor import Editor


def mark_exposed_results(editor: Editor) -> bool:
    """Returns whether there are any."""
    results = editor.graph.output_node().all_input_nodes
    used = {node for result in results for node in nodes.gradient_path(result)[:-1] if node.op != "placeholder"}
    found = [result for result in results if result in used and nodes.is_tensor(result) and nodes.may_learn(result)]
    for result in found:
        if nodes.FROZEN not in result.meta:
            users = list(result.users)
            with editor.graph.inserting_after(result):
                mark = editor.graph.call_function(spellings.exposed, (result,))
            mark.meta.update(result.meta)
            editor.redirect(result, mark, users)
    return bool(found)
