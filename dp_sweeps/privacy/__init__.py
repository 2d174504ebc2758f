"""Privacy accounting: from the settings of a training run to its (ε, δ) guarantee, and back.

Private training (DP-SGD) samples a batch of individuals, clips each one's gradient to norm 1, and adds
Gaussian noise to the sum. The run is (ε, δ)-differentially private if zeroing one individual's gradients
changes the probability of any outcome by at most a factor of e^ε, plus δ. So a smaller ε is more private, and
δ must be far below one over the number of individuals. The code uses these terms:

- N is the number of individuals, B the expected batch size and T the number of steps.
- The *noise multiplier* is the standard deviation of the noise on the sum.
- A *release* is any result that depends on the sensitive data, such as one noisy gradient.
- A *mechanism* is all the settings that determine ε, and the *accountant* computes ε from them.
- *Amplification* is the gain in privacy from sampling batches at random and keeping them secret.
- *Composition* gives the total ε of several releases.
- *Adjacency* says which two datasets must be hard to tell apart. Ours is *zero-out*: one individual's
  gradients are zero in one of the two.

Read `mechanism`, `accountant` and `calibration` for one run, `budget` and `summary` for several runs on the
same data, and `statement` and `verification` for what is published with a model.
"""
