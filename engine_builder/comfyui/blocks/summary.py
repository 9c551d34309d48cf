"""Say in a few lines which of a model's blocks have run on plans, and why the others have not."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from engine_builder.comfyui.status import describe_gain, describe_remedy, runtime_name
from engine_builder.pipelines.blocks.kinds import Kind, Outcome


def summarize(kinds: Iterable[Kind], runtime: str, subject: str, has_ended: bool) -> list[tuple[str, int]]:
    """Return each line with its level in the log. A ``subject`` takes the place of each count of blocks."""
    on_plans: list[Outcome] = []
    in_torch: dict[tuple[str, int], set[int]] = defaultdict(set)
    for kind in kinds:
        for outcome in kind.outcomes.values():
            if outcome.calls and not outcome.why_in_torch:
                on_plans.append(outcome)
            elif outcome.calls:
                level = logging.WARNING if outcome.obstacle else logging.INFO
                in_torch[outcome.why_in_torch + describe_remedy(outcome.choice.remedy), level] |= outcome.layer_ids
    ran = "ran" if has_ended else "running"
    lines = [(_describe_plans(on_plans, ran, runtime, subject), logging.INFO)] if on_plans else []
    for (reason, level), layer_ids in in_torch.items():
        if any(layer_ids <= outcome.layer_ids for outcome in on_plans):
            lines.append((f"{subject or _blocks(len(layer_ids))} also had calls in torch: {reason}.", level))
        else:
            lines.append((f"{subject or _blocks(len(layer_ids))} {ran} in torch: {reason}.", level))
    return lines or [("No block has run on a plan.", logging.INFO)]


def _describe_plans(outcomes: list[Outcome], ran: str, runtime: str, subject: str) -> str:
    layer_ids = set().union(*(outcome.layer_ids for outcome in outcomes))
    types = {name for outcome in outcomes if outcome.choice.plan for name in outcome.choice.plan.form.arithmetics}
    timings = [(outcome.choice.timing, outcome.calls) for outcome in outcomes if outcome.choice.timing]
    plan_ms = sum(calls * timing.measured.plan_ms for timing, calls in timings if timing.measured)
    torch_ms = sum(calls * timing.measured.torch_ms for timing, calls in timings if timing.measured)
    attention = " and ".join(sorted({timing.attention for timing, _ in timings} - {""}))
    details = f"in {' and '.join(sorted(types))}" + (f", with {attention} attention" if attention else "")
    subject = subject or _blocks(len(layer_ids))
    return f"{subject} {ran} on {runtime_name(runtime)} {details}{describe_gain(plan_ms, torch_ms)}."


def _blocks(count: int) -> str:
    return "1 block" if count == 1 else f"{count} blocks"
