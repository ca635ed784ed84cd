"""arch2vec's search by REINFORCE."""

import numpy as np
import torch
from torch import Tensor, nn

from nago import seeds
from nago.optimizers.problem import Problem
from nago.refinement.arch2vec import HIDDEN, PoolSearch, Supervised
from nago.refinement.encoder import LATENT
from nago.refinement.pretraining import seeded
from nago.refinement.refiner import normal_scores

EPISODE, UPDATES, RATE, SPREAD = 8, 4, 0.01, 0.5


class _Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(LATENT, HIDDEN), nn.Linear(HIDDEN, LATENT)

    def forward(self, visited: Tensor) -> Tensor:
        """The mean of the next point at the start of an episode, and after each of its `visited` embeddings."""
        means: Tensor = self.head(self.lstm(torch.cat([torch.zeros(1, LATENT), visited]))[0])
        return means


class Reinforce(PoolSearch):
    """An LSTM gives the mean of a normal distribution, and the unseen network nearest to a draw is trained.

    That network's embedding counts as the action, so the policy follows from the journal alone.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._trained_on: np.ndarray | None = None

    def _restart(self, embeddings: np.ndarray) -> None:
        """A policy's points mean nothing among other embeddings, so a new one learns from all episodes again."""
        with seeded(seeds.derive(self.problem.seed, "policy")):
            self._policy = _Policy()
        self._optimizer = torch.optim.Adam(self._policy.parameters(), RATE)
        self._learned = 0
        self._trained_on = embeddings

    def _learn(self, end: int) -> None:
        """From the episode that ends there. An advantage is a result's rank among the latest four episodes'."""
        recent = self.ended[max(0, end - 4 * EPISODE) : end]
        advantages = -torch.from_numpy(normal_scores(np.array(list(map(self.loss, recent))))[-EPISODE:]).float()
        actions = torch.from_numpy(self.embeddings()[self.rows(recent[-EPISODE:])])
        for _ in range(UPDATES):
            self._optimizer.zero_grad()
            surprise = (actions - self._policy(actions[:-1])).square().sum(1) / 2
            (surprise * (advantages - advantages.mean())).mean().backward()
            self._optimizer.step()

    def pick(self, rng: np.random.Generator) -> tuple[int, int]:
        embeddings = self.embeddings()
        if embeddings is not self._trained_on:
            self._restart(embeddings)
        with seeded(0):
            while self._learned + EPISODE <= len(self.ended):
                self._learned += EPISODE
                self._learn(self._learned)
            mean = self._policy(torch.from_numpy(embeddings[self.rows(self.ended[self._learned :])]))[-1:].detach()
        return int(self.distances(mean.numpy() + SPREAD * rng.standard_normal(LATENT)).argmin()), 1


class SupervisedReinforce(Supervised, Reinforce):
    """REINFORCE on embeddings that are learned from the results."""
