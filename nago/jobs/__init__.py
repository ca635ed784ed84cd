"""Trainings as jobs for an engine."""
