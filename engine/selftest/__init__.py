"""Checks that this machine computes, pins and reads correctly."""

from ntbench.engine.selftest.checks import Outcome
from ntbench.engine.selftest.suites import run_selftest

__all__ = ["Outcome", "run_selftest"]
