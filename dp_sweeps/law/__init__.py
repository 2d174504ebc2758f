"""Fit a scaling law to a sweep's loss curves, and measure how wrong it is.

M is a model's parameter count, T its number of steps and B its batch size. σ̄ is the noise-batch ratio: the
standard deviation of the noise that privacy adds to the mean gradient. With K "bands", that noise is
correlated over K steps, so that later noise cancels some of the earlier.

A sweep's "main grid" varies M, σ̄ and the learning rate, and a "cell" is one pair of M and σ̄. "Probes" are
the few other runs, which change the batch size, the bands or the optimizer.
"""
