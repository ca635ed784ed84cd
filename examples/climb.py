import numpy as np

import nago


@nago.register_method("climb")
class HillClimb(nago.Optimizer):
    """Try a random neighbour of the best config so far."""

    def ask(self, rng: np.random.Generator) -> nago.Proposal:
        if not self.done:
            return nago.Proposal(self.space.sample(rng), self.max_budget)
        best = min(self.done.values(), key=lambda trial: (self.loss(trial), trial.id))
        return nago.Proposal(self.space.mutate(best.config, rng), self.max_budget)
