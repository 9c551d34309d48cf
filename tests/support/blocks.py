"""Models of a few lines, and checks that their blocks really ran on plans."""

import torch


class Stack(torch.nn.Module):
    """Calls each of its blocks on the last one's result, with the same further arguments."""

    def __init__(self, make_block, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(make_block() for _ in range(layers))
        self.eval()

    @torch.no_grad()
    def forward(self, states, *args, **kwargs):
        for block in self.blocks:
            states = block(states, *args, **kwargs)
        return states


class Computing(torch.nn.Module):
    """A block with one linear layer, whose ``forward`` is the function that it is given."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        self.linear = torch.nn.Linear(32, 32)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, states, *args, **kwargs):
        return self.function(self, states, *args, **kwargs)


def stack_of(function, **layer_makers):
    return Stack(lambda: Computing(function, **{name: make() for name, make in layer_makers.items()}))


def calls_on_plans(handle):
    """Return how many calls the plans have served, after checking that no block runs in torch."""
    report = handle.report()
    assert {row.runs_on for row in report.blocks} == {report.runtime}, str(report)
    return sum(row.calls for row in report.blocks)


def plan_count(handle):
    return len({row.keys for row in handle.report().blocks if row.keys})


class Work(list):
    """A listener that keeps each capture and build that is started."""

    def __call__(self, event):
        if event.kind == "started" and event.stage in ("export", "compile"):
            self.append(event.stage)
