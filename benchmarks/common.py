"""What the benchmarks on texts of mixed lengths share."""

import concurrent.futures
import multiprocessing

import numpy as np


def log_normal(rng, count, median, spread, least=1, most=None):
    """`count` whole numbers at evenly spaced quantiles of that distribution, in random order."""
    quantiles = np.quantile(rng.lognormal(0, spread, 10**5), (np.arange(count) + 0.5) / count)
    return rng.permutation(np.clip(median * quantiles, least, most).astype(int))


def in_own_process(f, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own:
        return own.submit(f, *args).result()
