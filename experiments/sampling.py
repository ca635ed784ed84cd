"""Sample 1,000 random points of hnag at 4 M parameters: how long it takes, and how well the limit is used."""

import statistics
import time

import numpy as np
from common import record

import nago

if __name__ == "__main__":
    space, rng = nago.SearchSpace.named("hnag"), np.random.default_rng(0)
    times, shares, miscounted = [], [], []
    for seed in range(1000):
        generator, started = space.generator(space.sample(rng)), time.perf_counter()
        arch = generator.sample(seed)
        times.append(1000 * (time.perf_counter() - started))
        shares.append(arch.params / generator.max_params)
        if seed % 10 == 0:
            miscounted.append(arch.params != sum(weight.numel() for weight in nago.create_model(arch).parameters()))
    result = {
        "samples": len(times),
        "milliseconds": {"median": statistics.median(times), "worst": max(times)},
        "share_of_limit": {"lowest": min(shares), "over": sum(share > 1 for share in shares)},
        "built": len(miscounted),
        "miscounted": sum(miscounted),
    }
    record("sampling", result)
