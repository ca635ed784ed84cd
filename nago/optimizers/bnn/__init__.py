"""Proposals from a Bayesian neural network with a noise head, as in the paper's MOBO."""
