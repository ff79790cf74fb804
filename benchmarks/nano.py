"""A trained nano at several budgets and in int8: python benchmarks/nano.py DATA RUN"""

import argparse
from functools import partial
from pathlib import Path

from common import format_speedup, print_header, print_row, time_interleaved

import dpp
from dpp.data.discover import open_dataset
from dpp.data.images import read_image

BUDGETS = (1, 0.4, 0.2, 0.1)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "run"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    routed = dpp.load(arguments.run)
    int8 = dpp.export(arguments.run, arguments.run / "int8.onnx", int8=arguments.data).path
    variants = {
        "nano": (routed, None),
        **{f"nano, budget {budget}": (routed, budget) for budget in BUDGETS},
        "nano, int8": (dpp.load(int8), None),
    }
    images = [read_image(sample.path) for sample in open_dataset(arguments.data).split("test")[:24]]
    ms = time_interleaved(
        {name: partial(model, budget=budget) for name, (model, budget) in variants.items()}, images, 3
    )
    print_header("model", "test AP", "head cost", "ms")
    for name, (model, budget) in variants.items():
        evaluation = dpp.evaluate(arguments.data, model, "test", budget)
        print_row(
            name,
            evaluation.ap,
            f"{evaluation.cost_share:.0%}",
            format_speedup(ms["nano, budget 1"], ms[name]),
        )
