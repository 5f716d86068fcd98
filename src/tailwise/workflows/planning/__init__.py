"""Decides what a preset trains, from trials on a sample of the data and from the time limit."""

from tailwise.workflows.planning.planner import Candidate, resolve_plan

__all__ = ["Candidate", "resolve_plan"]
