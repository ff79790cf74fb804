import json
from dataclasses import asdict
from itertools import islice
from typing import Annotated

from typer import Argument, Option

import dpp
from dpp.cli import options


def bench(
    sources: Annotated[
        list[str], Argument(help="Images, directories, globs or videos; the first 16 frames are used.")
    ],
    model: options.Model = None,
    budget: options.Budget = None,
    seconds: Annotated[float, Option(min=0, help="How long to go on timing.")] = 5,
    size: options.Size = None,
    tiles: options.Tiles = "auto",
    as_json: options.Json = False,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    threads: options.Threads = None,
    half: options.Half = False,
) -> None:
    """Time a model on this machine, routed against dense, from decoded image to detections."""
    from dpp.data.sources import expand_sources, iterate_frames
    from dpp.evaluation.benchmark import MAX_IMAGES, benchmark

    images = [frame.read() for frame in islice(iterate_frames(expand_sources(sources)), MAX_IMAGES)]
    if not images:
        raise dpp.DppError(f"{sources[0]}: there is no frame to time")
    result = benchmark(
        dpp.load(model, engine, device, threads, half), images, budget, seconds, size=size, tiles=tiles
    )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print("        median ms   p95 ms  images/s  head GFLOPs")
    for name, row in (("routed", result.routed), ("dense", result.dense)):
        if row:
            print(
                f"{name:<8}{row.median_ms:9.1f}{row.p95_ms:9.1f}{row.images_per_second:10.1f}{row.head_gflops:13.3g}"
            )
    if result.speedup:
        print(f"Routed runs at {result.speedup:.2f}× the dense speed over {result.runs} runs.")
    print(f"Peak memory: {result.peak_memory_mb:.0f} MB")
