"""Private attributes of fx's graphs and nodes."""

from torch import fx

from .names import Attribute, Table, instance, on_first_use

NAMES: Table = {
    "is_erased": Attribute("torch.fx:Node", "_erased", lambda node: node(fx.Graph(), "x", "placeholder", "x", (), {})),
    # The sentinel that comes before a graph's first node and after its last.
    "root": Attribute("torch.fx:Graph", "_root", instance),
    "log_usage": "torch._C:_log_api_usage_once",  # the node that a module's construction leaves in a graph
}
__getattr__ = on_first_use(globals(), NAMES)
