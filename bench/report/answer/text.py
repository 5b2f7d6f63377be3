"""An answer in words, for the terminal and for a report's page."""

from collections.abc import Sequence

from bench.errors import plural
from bench.report.answer.schema import Culprit, WorkloadAnswer
from bench.report.checks import format_lines
from bench.report.table import one_line

_MOST_PRINTED = 3


def labelled_lines(answer: WorkloadAnswer) -> list[tuple[str, str]]:
    """Return the answer's lines. One without a label is code or a command, and belongs to the line above."""
    subject = f"{answer.workload}, under {answer.present} on {plural(answer.ranks, 'rank')} ({answer.origin})"
    lines = [("answer", subject), *_with_command("scaling", answer.scaling.text, answer.scaling.command)]
    lines.append(("limit", answer.bottleneck.text))
    for advice in answer.advice:
        if not advice.edits:
            lines += _with_command("change", advice.text, advice.command)
            continue
        lines.append(("change", advice.text))
        for edit in advice.edits:
            lines += [("edit", f"{edit.where}:"), *(("", line) for line in edit.code)]
    again = next((advice.command for advice in answer.advice if advice.edits and advice.command), None)
    if again:
        lines += [("measure", "To learn what an edit gains, make it and run again:"), ("", again)]
    if not answer.advice and answer.bottleneck.culprit == Culprit.NOTHING:
        lines.append(("change", "nothing"))
    return [(label, one_line(text)) for label, text in lines]


def _with_command(label: str, text: str, command: str | None) -> list[tuple[str, str]]:
    return [(label, f"{text}. To measure that:"), ("", command)] if command else [(label, text)]


def format_answers(found: Sequence[WorkloadAnswer]) -> str:
    """Return the first few answers for the terminal, each after an empty line, or "" if there are none."""
    blocks = [
        format_lines((label, text if label else f"  {text}") for label, text in labelled_lines(answer))
        for answer in found[:_MOST_PRINTED]
    ]
    if found[_MOST_PRINTED:]:
        more = plural(len(found) - _MOST_PRINTED, "more workload")
        blocks.append(f"\nThe page of `python -m bench report` has the answers for {more}.")
    return "".join(f"{block}\n" for block in blocks)
