"""Decides where each weight is kept, and predicts the speed."""

from ntbench.engine.planning.budgets import make_plans, resolve, vram_overhead_bytes
from ntbench.engine.planning.experts import ExpertPlan
from ntbench.engine.planning.forecast import Forecast, make_forecast
from ntbench.engine.planning.machine import find_gpu
from ntbench.engine.planning.placement import Plan
from ntbench.engine.planning.probes import measure_bandwidths, read_trials
from ntbench.engine.planning.roofline import Bandwidths, Roofline, Traffic

__all__ = [
    "Bandwidths", "ExpertPlan", "Forecast", "Plan", "Roofline", "Traffic", "find_gpu", "make_forecast",
    "make_plans", "measure_bandwidths", "read_trials", "resolve", "vram_overhead_bytes",
]  # fmt: skip
