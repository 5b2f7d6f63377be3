"""Puts other code in the place of GPU code that torch or a library would compile, record or fetch.

Each substitute computes the same function. One that runs other code than the script chose says so in
`replaced`.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from bench.probe.private.cuda import ALLOW_FUSING, COMPILE_BY_INDUCTOR
from bench.simulator import GAP, replaced
from bench.system.patching import around, change_arguments, once_imported


@around(*COMPILE_BY_INDUCTOR)
def _compile(original: Callable[..., Any], backend: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.cuda.is_initialized():  # The script computes on the CPU, for which Inductor works.
        return original(backend, graph, *args, **kwargs)
    replaced.add("The graphs of torch.compile ran operation by operation, and not as Inductor's kernels.")
    return graph.forward


@around(torch.cuda.graphs, "make_graphed_callables", torch.cuda)
def _graph(_original: Callable[..., Any], callables: Any, *_args: Any, **_kwargs: Any) -> Any:
    replaced.add("What was given to make_graphed_callables ran as it is, and not as a CUDA graph.")
    return callables


class NoHubKernel(FileNotFoundError, RuntimeError):
    """The hub raises the first when it has no kernel for a GPU, and callers catch that to fall back."""


def _on_kernel_hub(hub: ModuleType) -> None:
    """Have Hugging Face's hub know no kernel for our GPU, so that torch's operations take their place.

    transformers asks it for every model that it loads onto a GPU, if the package is installed.
    """
    if not hasattr(hub, "kernelize"):  # Many a repository has a module of this name.
        return

    @around(hub, "kernelize")
    def _(_original: Callable[..., Any], model: torch.nn.Module, **_options: Any) -> torch.nn.Module:
        if any(hasattr(type(layer), "kernel_layer_name") for layer in model.modules()):
            replaced.add("The model's own layers ran in place of kernels from Hugging Face's hub.")
        return model

    @around(hub, "has_kernel")
    def _(_original: Callable[..., bool], repo_id: str, *_args: Any, **_kwargs: Any) -> bool:
        replaced.add(f"The script was told that {repo_id} has no kernel for its GPU.")
        return False

    @around(hub, "get_kernel")
    def _(_original: Callable[..., Any], repo_id: str, *_args: Any, **_kwargs: Any) -> None:
        hub.has_kernel(repo_id)
        raise NoHubKernel(f"{GAP} the kernel {repo_id} from Hugging Face's hub.")


def _on_transformers(modeling: ModuleType) -> None:
    """Give a model its default attention in the place of the flash-attn package or its copy on the hub."""

    def without_flash(name: str | None) -> str | None:
        if name is None or "flash" not in name:
            return name
        replaced.add(f"The model's default attention ran in place of {name}.")
        return None

    chooser = "_check_and_adjust_attn_implementation"
    if hasattr(modeling.PreTrainedModel, chooser):  # Old releases choose elsewhere.
        change_arguments(modeling.PreTrainedModel, chooser, attn_implementation=without_flash)


def _on_triton(_: ModuleType) -> None:
    import_module("bench.simulator.kernels.interpreter").install()


# TorchScript then runs the operations one by one, as it does in a function's first calls.
around(*ALLOW_FUSING)(lambda original, _: original(False))
getattr(*ALLOW_FUSING)(False)

once_imported("kernels", _on_kernel_hub)
once_imported("transformers.modeling_utils", _on_transformers)
once_imported("triton", _on_triton)
