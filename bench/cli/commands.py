"""The commands. Each takes a parser and its arguments, and its docstring describes it in `--help`.

To add a command, write its function, and give it a row in `COMMANDS`.
"""

import gc
import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from bench.cli import document
from bench.cli.completion import complete
from bench.cli.parser import Answered, Parser, help_text, split_at_script
from bench.cli.showing import show_config, show_info
from bench.config.check import CheckConfig, read_check
from bench.config.fields import with_overrides
from bench.config.hydra_config import Variant, single
from bench.config.request import Kind, Request
from bench.config.schema import NETWORK_KEYS, Config
from bench.config.settings import read_keys
from bench.errors import BadInput, Exit
from bench.launch.folder import refuse_if_taken
from bench.predict.settings import DATA_KEYS, PredictConfig
from bench.records.privacy import hide_arguments
from bench.system.membership import Membership, detect, server_membership
from bench.system.signals import importing

# Thousands of records are millions of objects, which Python would search for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_NETWORK_HELP = """
Start it as you would a run: under torchrun, srun or compose, or with launcher=emulated.
The exit status is 4 if a host stands out, or else 3 if a collective's result was wrong."""
_PREDICT_HELP = """

  python -m bench predict model=resnet50 node_speed=2900 gpus=8 batch_size=128 link=25gbit,100gbit nodes=16
  python -m bench predict model=custom model.factory=my_models:build speed=90 measured=nccl.txt
  python -m bench predict model.factory=my_models:build dataset.factory=my_data:load speed=9000 link=10gbit
  python -m bench predict runs/alone link=100gbit fabric=rdma
  python -m bench predict measured=small.csv at=large.csv out=predicted.csv"""


def _request(options: Namespace) -> Request:
    """Return what a run's keys ask for, unless a flag such as `--cfg` asks only for text."""
    if options.help:
        for name, (usage, command) in COMMANDS.items():
            line = f"{name} {usage}".strip()
            print(f"{'' if name else 'usage:':<7}python -m bench {line:<36}{command.__doc__}")
        print(f"\n{help_text(options.config_dir)}")
        raise Answered
    if options.shell_completion:
        complete(options.overrides, COMMANDS)
        raise Answered
    request = Request.of(
        options.overrides, options.multirun, options.config_dir, options.script, options.config_name
    )
    if options.info:
        show_info(request, options)
        raise Answered
    if options.cfg:
        show_config(request, options)
        raise Answered
    return request


def _execute(request: Request, membership: Membership | None) -> Exit:
    """Carry a request out on this machine, or join the cluster's job, whose lead then does that."""
    if membership is None:
        request.resolved()  # since importing torch takes seconds, and a mistake should not wait for it
    with importing():
        from bench.cli.execute import execute_request
        from bench.launch.cluster.joining import join_job
        from bench.launch.deployment import Launcher

    def work(launcher: Launcher) -> Exit:
        with document.noting_errors():  # a lead passes its error on to the others, and does not raise it
            return execute_request(request, launcher)

    return join_job(membership, request, work) if membership else work(Launcher())


def _train(parser: Parser, arguments: list[str]) -> Exit:
    """Train: a run, a sweep or a study."""
    return _execute(_request(parser.parse_run(arguments)), detect(os.environ))


def _server(parser: Parser, arguments: list[str]) -> Exit:
    """Be a BytePS server of a job on a cluster."""
    options = parser.parse_run(arguments)
    has_address = options.overrides and not re.search("[=~]", options.overrides[0])
    address = options.overrides.pop(0) if has_address else None
    return _execute(_request(options), server_membership(address, os.environ))


def _network(parser: Parser, arguments: list[str]) -> Exit:
    """Measure a cluster, and name the hosts that stand out."""
    parser.description = f"{parser.description}{_NETWORK_HELP}"
    settings = parser.parse_settings(arguments, Config(), NETWORK_KEYS)
    values, _ = read_keys(Config, settings, "network", only=NETWORK_KEYS)
    hide_arguments([values])
    # Its ranks are joined as for the plainest backend.
    config = with_overrides(single(["backend=allreduce", "time_scale=1"], None).config, values)
    return _execute(Request(Kind.NETWORK, [Variant(config)]), detect(os.environ))


def _contract(parser: Parser, arguments: list[str]) -> Exit:
    """Test a backend against the contract."""
    config = _request(parser.parse_run(arguments)).config
    with importing():
        from bench.launch.contract import contract_claims

    claims = contract_claims(config)
    document.add(clauses=claims)
    print(*claims, sep="\n")
    return Exit.DONE if all(claim.holds for claim in claims) else Exit.DIFFERENT


def _doctor(parser: Parser, arguments: list[str]) -> Exit:
    """Check this machine; --build also builds BytePS, or Horovod with backend=horovod."""
    parser.add_argument("--build", action="store_true")
    options = parser.parse_run(arguments)
    config = _request(options).resolved().config
    membership = detect(os.environ)
    with importing():
        from bench.launch.doctor import PROBLEM, examine

    items = []
    for item in examine(config, membership, options.build):
        print(f"{item.state:<8} {item.name:<14} {item.text}", flush=True)
        items.append(item)
    document.add(items=items)
    has_problem = any(item.state == PROBLEM for item in items)
    print("\nMend each PROBLEM first." if has_problem else "\nA run with these settings can start.")
    return Exit.BAD_INPUT if has_problem else Exit.DONE


def _check(parser: Parser, arguments: list[str]) -> Exit:
    """Does your script train what one process would?"""
    parser.usage = f"{parser.usage} [ARGUMENTS]   (or: -- -m MODULE ..., or: -- torchrun ...)"
    arguments, script = split_at_script(arguments)
    config = read_check(parser.parse_settings(arguments, CheckConfig()), script)
    refuse_if_taken(Path(config.out or "runs/new").expanduser())
    with importing():
        from bench.launch.check.launches import check_script
        from bench.report.checks import format_check

    folder, record = check_script(config, script)
    document.add_folder(folder)
    print(format_check(record, folder))
    return record.exit_status


def _report(parser: Parser, arguments: list[str]) -> Exit:
    """Make tables, plots and a page from records."""
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="all records under it are read")
    parser.add_argument("--out", type=Path, default=Path("report"), metavar="DIR", help="by default report/")
    parser.add_argument(
        "--columns",
        type=lambda text: [name.strip() for name in text.split(",")],
        default=(),
        metavar="A,B",
        help="the columns of table.tex, .md and .csv, as in method,lr,accuracy; an unknown name lists them",
    )
    options = parser.parse_intermixed_args(arguments)
    with importing():
        from bench.report.publish import report, written_tables

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    out = options.out.expanduser()
    status = report(options.folders, out, options.columns)
    document.add_later(lambda: {"folder": out, "tables": written_tables(out)})
    return status


def _compare(parser: Parser, arguments: list[str]) -> Exit:
    """Did A and B train the same model? Is one faster?"""
    for name in ("A", "B"):
        parser.add_argument(name, type=Path, help="the folder of a run, or of several")
    parser.add_argument("--threshold", type=_share, help="exit 4 if B is detectably slower by more than this")
    options = parser.parse_intermixed_args(arguments)
    with importing():
        from bench.report.compare import compare

    status, pairs, left_out = compare(options.A, options.B, options.threshold)
    document.add(pairs=pairs, left_out=left_out)
    document.add_later(lambda: {"a": document.rows_under(options.A), "b": document.rows_under(options.B)})
    return status


def _share(text: str) -> float:
    if not re.fullmatch(r"\d\d?(\.\d+)?%", text):
        raise BadInput(f"--threshold {text} is not a percentage below 100. Write --threshold 5%, say.")
    return float(text.removesuffix("%")) / 100


def _predict(parser: Parser, arguments: list[str]) -> Exit:
    """Predict step times on a larger cluster."""
    parser.description = f"{parser.description}{_PREDICT_HELP}"
    words = parser.parse_settings(arguments, PredictConfig())
    # These are keys of a run, which describe the user's own model and data.
    model_keys = [word for word in words if word.startswith(("model.factory=", "model.args", *DATA_KEYS))]
    values, paths = read_keys(PredictConfig, [word for word in words if word not in model_keys], "predict")
    with importing():
        from bench.cli.predict import predict

    return predict(PredictConfig(**values), set(values), paths, model_keys)


# Each command's usage and function, by its name. The nameless one trains.
COMMANDS: dict[str, tuple[str, Callable[[Parser, list[str]], Exit]]] = {
    "": ("[-m] [KEY=VALUE ...] [-- SCRIPT]", _train),
    "check": ("[KEY=VALUE ...] -- SCRIPT", _check),
    "report": ("DIR... [--out DIR]", _report),
    "compare": ("A B [--threshold 5%]", _compare),
    "network": ("[KEY=VALUE ...]", _network),
    "predict": ("[RUN] KEY=VALUE ...", _predict),
    "contract": ("[KEY=VALUE ...]", _contract),
    "doctor": ("[--build] [KEY=VALUE ...]", _doctor),
    "server": ("[HOST:PORT] [KEY=VALUE ...]", _server),
}
