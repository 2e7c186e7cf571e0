"""Stochastic biochemical reaction networks on JAX."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from mesokin.deterministic.ode import ode
from mesokin.deterministic.steady import steady_state
from mesokin.numerics.lyapunov import solve_lyapunov
from mesokin.results.status import Status
from mesokin.noise.linear import hlna, lna, pahlajani, sslna
from mesokin.simulation.simulate import simulate
from mesokin.simulation.jump import Exact
from mesokin.simulation.keep import Streamed
from mesokin.errors import MesokinError, MesokinWarning, ModelError, SolveError, UnknownNameError
from mesokin.formats.load import load
from mesokin.network.event import Event
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction

__all__ = [
    "Event",
    "Input",
    "MesokinError",
    "MesokinWarning",
    "ModelError",
    "Network",
    "Reaction",
    "SolveError",
    "UnknownNameError",
    "load",
]
