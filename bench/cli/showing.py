"""Answers Hydra's `--cfg`, `--package` and `--info`, which print the config in place of running it."""

import dataclasses
from argparse import Namespace
from typing import Any

import hydra
import yaml

from bench.cli import document
from bench.config import hydra_keys
from bench.config.hydra_config import hydra_info
from bench.config.request import Request, hydra_settings
from bench.errors import BadInput, as_typed, did_you_mean, near

# Hydra's own `config` would lack the keys that are taken letter for letter, so that part is printed here.
_PARTS_OF_A_TOPIC = {
    "config": ("searchpath", "defaults-tree", "defaults"),
    "all": ("plugins", "searchpath", "defaults-tree", "defaults"),
}


def show_config(request: Request, options: Namespace) -> None:
    """Print each run's config as it would run, and so resolved. Only `hydra` waits for `--resolve`."""
    configs: list[Any] = [dataclasses.asdict(config) for config in request.resolved().configs]
    if options.cfg in ("hydra", "all"):
        node = hydra_settings(options.overrides, options.config_dir, options.config_name)
        own = {"hydra": hydra_keys.resolved(node, request.config) if options.resolve else node}
        configs = [own] if options.cfg == "hydra" else [own | config for config in configs]
    package = None if options.package == "_global_" else options.package
    if package:
        configs = [_selected(config, package) for config in configs]
    document.add(configs=configs)
    print("---\n".join(_as_text(config, package) for config in configs), end="")


def show_info(request: Request, options: Namespace) -> None:
    """Print what Hydra says about how it composes the first run."""
    own = [override for override in options.overrides if not hydra_keys.is_for_hydra(override)]
    if options.info == "all":
        print(f"Hydra {hydra.__version__}")
    for topic in _PARTS_OF_A_TOPIC.get(options.info, [options.info]):
        print(hydra_info(topic, own, options.config_dir, options.config_name), end="")
    if options.info in _PARTS_OF_A_TOPIC:
        print("\nConfig\n******")
        show_config(request, options)


def _selected(config: Any, package: str) -> Any:
    for name in package.split("."):
        if not (isinstance(config, dict) and name in config):
            guess = did_you_mean(near(name, config if isinstance(config, dict) else ()))
            fix = "Use --cfg hydra" if name == "hydra" else "Give a group or a key, such as backend or lr"
            raise BadInput(f"--package {package}: the config has no '{name}'.{guess} {fix}.")
        config = config[name]
    return config


def _as_text(config: Any, package: str | None) -> str:
    if not isinstance(config, dict | list):
        return f"{as_typed(config)}\n"
    return (f"# @package {package}\n" if package else "") + yaml.safe_dump(config, sort_keys=False)
