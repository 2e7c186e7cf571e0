"""Stochastic biochemical reaction networks on JAX."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from mesokin import models
from mesokin.deterministic.ode import ode
from mesokin.deterministic.steady.multistability import SteadyState, SteadyStates, steady_states
from mesokin.deterministic.steady.state import steady_state
from mesokin.errors import (
    MesokinError,
    MesokinWarning,
    ModelError,
    SolveError,
    TooLargeError,
    UnknownNameError,
    UnreliableError,
)
from mesokin.filtering.estimates import Estimates
from mesokin.filtering.kalman import EKF, UKF
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.particle.rbpf import RBPF
from mesokin.filtering.result import Filtered
from mesokin.filtering.run import run_filter
from mesokin.formats.load import load, loads
from mesokin.formats.petab.problem import PEtabProblem, load_petab
from mesokin.formats.save import dumps, save
from mesokin.inference.cells import CellEstimates
from mesokin.inference.checks.check import Check
from mesokin.inference.compare import Comparison, compare
from mesokin.inference.fit import fit
from mesokin.inference.genes.fit_each import fit_each
from mesokin.inference.genes.result import GeneFits
from mesokin.inference.information import Information, fisher_information
from mesokin.inference.likelihoods.experiment import Experiment
from mesokin.inference.likelihoods.likelihood import Likelihood, likelihood
from mesokin.inference.likelihoods.linear_noise import HLNA, LNA, SSLNA
from mesokin.inference.likelihoods.rate_equations import RateEquations
from mesokin.inference.likelihoods.statistics import Statistics
from mesokin.inference.posterior import Posterior, posterior
from mesokin.inference.result import Fit
from mesokin.longrun.stationary import stationary
from mesokin.longrun.timing import stationary_timing
from mesokin.master.equation import MasterEquation, master_equation
from mesokin.master.result import Distribution
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.division import Division
from mesokin.network.event import Event
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.noise.accuracy.corrected import Corrected
from mesokin.noise.linear import hlna, lna, pahlajani, sslna
from mesokin.noise.oscillator.limit_cycle import LimitCycle, limit_cycle
from mesokin.noise.result import Noise
from mesokin.noise.sensitivity import sensitivity
from mesokin.noise.slow_scale.heuristic import has_reduced_master_equation, heuristic_network
from mesokin.noise.stepping import Euler, Substeps
from mesokin.numerics import cache as _cache
from mesokin.numerics.lyapunov import solve_lyapunov
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.tables.read import read_data
from mesokin.process.state_space import StateSpace
from mesokin.process.status import Status
from mesokin.rare.event import rare_event
from mesokin.rare.result import RareEvent
from mesokin.rare.steered.choice import Steered
from mesokin.rare.wssa import SWSSA, WSSA, GuidedWSSA
from mesokin.report.noise import NoiseReport, noise_report
from mesokin.report.oscillator import OscillatorReport
from mesokin.results.ensemble import Ensemble
from mesokin.results.oscillation import Oscillation
from mesokin.results.passage import Passage
from mesokin.results.plots import METHOD_COLOURS
from mesokin.results.sensitivity import Sensitivity
from mesokin.results.solution import Solution
from mesokin.results.sources import Sources
from mesokin.results.stationary import Stationary
from mesokin.results.summary import Summary
from mesokin.results.trajectory import Trajectory
from mesokin.simulation.approximate.langevin import Langevin
from mesokin.simulation.approximate.tau_leap import TauLeap
from mesokin.simulation.ensemble.keep import Streamed
from mesokin.simulation.exact.ssa import Exact
from mesokin.simulation.simulate import first_passage, simulate
from mesokin.simulation.trajectory import trajectory
from mesokin.switches.continuation import continuation
from mesokin.switches.diagram import Bifurcations, Branch, Continuation
from mesokin.switches.horizon import WeightedEnsemble
from mesokin.switches.passage import mean_passage_time
from mesokin.switches.result import PassageTime

_cache.turn_on()

__all__ = [
    "EKF",
    "HLNA",
    "LNA",
    "METHOD_COLOURS",
    "RBPF",
    "SSLNA",
    "SWSSA",
    "UKF",
    "WSSA",
    "Bifurcations",
    "Branch",
    "CellEstimates",
    "Check",
    "Comparison",
    "Continuation",
    "Corrected",
    "Data",
    "DelayedStep",
    "Distribution",
    "Division",
    "Ensemble",
    "Estimates",
    "Euler",
    "Event",
    "Exact",
    "Experiment",
    "Filtered",
    "Fit",
    "GeneFits",
    "GuidedWSSA",
    "Information",
    "Input",
    "JumpFilter",
    "Langevin",
    "Likelihood",
    "LimitCycle",
    "MasterEquation",
    "MesokinError",
    "MesokinWarning",
    "ModelError",
    "Network",
    "Noise",
    "NoiseReport",
    "Observation",
    "Oscillation",
    "OscillatorReport",
    "PEtabProblem",
    "Passage",
    "PassageTime",
    "Posterior",
    "RareEvent",
    "RateEquations",
    "Reaction",
    "Sensitivity",
    "Solution",
    "SolveError",
    "Sources",
    "StateSpace",
    "Stationary",
    "Statistics",
    "Status",
    "SteadyState",
    "SteadyStates",
    "Steered",
    "Streamed",
    "Substeps",
    "Summary",
    "TauLeap",
    "TooLargeError",
    "Trajectory",
    "UnknownNameError",
    "UnreliableError",
    "WeightedEnsemble",
    "compare",
    "continuation",
    "dumps",
    "first_passage",
    "fisher_information",
    "fit",
    "fit_each",
    "has_reduced_master_equation",
    "heuristic_network",
    "hlna",
    "likelihood",
    "limit_cycle",
    "lna",
    "load",
    "load_petab",
    "loads",
    "master_equation",
    "mean_passage_time",
    "models",
    "noise_report",
    "ode",
    "pahlajani",
    "posterior",
    "rare_event",
    "read_data",
    "run_filter",
    "save",
    "sensitivity",
    "simulate",
    "solve_lyapunov",
    "sslna",
    "stationary",
    "stationary_timing",
    "steady_state",
    "steady_states",
    "trajectory",
]
