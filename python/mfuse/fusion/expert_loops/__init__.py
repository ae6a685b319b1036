"""Recognises experts that are written as a Python loop, before Dynamo breaks its graph at them.

The loop and the statements that prepare it become one node of the graph, if they are proved:

1. statements.py finds a loop that writes into a tensor, and the statements at which its preparation may start.
2. interpreter.py runs their source once for every expert, on values that stand for any routing. Only Python without
   side effects is accepted, and what it reads of modules and globals becomes a guard (outside.py).
3. selections.py follows the ids through masks and indexes, so each gathered row has a known token, slot and expert.
   rows.py records what is computed from such rows, as a small graph.
4. proof.py reads each write as weight x MLP(token), with the reader of the grouped pattern. The writes must cover each
   expert and each slot once, and differ only in their parameters.

recognition.py is what the trace calls, and roles.py sees to it that there is one. The node runs the statements as
written, until patterns/experts/loop.py puts the op in its place. On each layer's first call the two are compared.
"""
