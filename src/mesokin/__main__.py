"""The `mesokin` command: a noise report on one model."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from mesokin import models
from mesokin.errors import MesokinError
from mesokin.formats.load import load
from mesokin.network.network import Network
from mesokin.process.arguments import require_network
from mesokin.report.noise import noise_report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mesokin",
        description="How noisy each species of a model is, by LNA, ssLNA, hLNA, exact "
        "simulation and the master equation, which to believe, where the noise comes from, "
        "and which constants control it. Of an oscillator, the period and the noise in that.",
    )
    add = parser.add_argument
    add(
        "model", help=f"a .crn, SBML, Antimony or .net file, or one of: {', '.join(models.names())}"
    )
    add("--fast", nargs="+", metavar="SPECIES", help="the fast species (default: chosen for you)")
    add("--volume", type=float, help="molecules per unit (default: the model's own)")
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="other values than the model's")
    add(
        "--sampling",
        choices=["population", "lineage"],
        default="population",
        help="which cells, if they divide (default: population)",
    )
    add("--runs", type=int, help="runs to simulate, 0 for none (default: what takes seconds)")
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--figure", type=Path, metavar="FILE", help="also save a figure, as .png, .pdf or .svg")
    return parser


def _network(model: str, volume: float | None) -> Network:
    if Path(model).suffix or Path(model).is_file():
        loaded = load(model, volume=volume)
        require_network(loaded)
        return loaded
    return models.get(model) if volume is None else models.get(model, volume=volume)


def _show(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may be in any alphabet
    parser = _parser()
    options = parser.parse_args(argv)
    if options.figure and options.figure.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--figure takes a .png, .pdf or .svg file")
    values = dict(pair.partition("=")[::2] for pair in options.set)
    if not all(values.values()):
        parser.error("--set takes pairs without spaces, such as k=2")
    fast = options.fast and ",".join(options.fast).replace(",", " ").split()
    try:
        net = _network(options.model, options.volume).set(values)
        report = noise_report(
            net,
            key=jax.random.key(options.seed),
            fast=fast,
            n=options.runs,
            sampling=options.sampling,
        )
        size = f"{len(net.species)} species, {len(net.reactions)} reactions"
        cells = f", --sampling {options.sampling}" if net.structure.division else ""
        _show(f"{options.model}: {size}, volume {float(net.volume):g}{cells}\n\n{report}")
        if options.figure:
            report.plot().savefig(options.figure, dpi=150)
    except (MesokinError, OSError) as error:
        print(f"mesokin: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
