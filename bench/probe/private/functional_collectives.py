"""torch's functional collectives, which do not pass through the functions of `torch.distributed`."""

MODULE = "torch.distributed._functional_collectives"
# The kind of each, by its name. A release has either the names with `single` and their aliases, or only those
# with `tensor`.
KINDS = {
    "all_reduce": "all_reduce",
    "all_gather_single": "all_gather",
    "all_gather_tensor": "all_gather",
    "all_gather_tensor_autograd": "all_gather",
}
