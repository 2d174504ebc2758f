"""Sum the clipped per-example gradients of any module. This package imports only torch.

Private training clips each example's gradient before summing, but autograd gives only the sum. For most
layers, an example's gradient follows from the layer's input and its output's gradient. So one backward pass
is enough:

- `taps` record those two tensors. Each operation on trained parameters is a *use*.
- `rules` turn them into a *form* from `per_example`, a compact stand-in for each example's gradient.
- `summing` computes the norms from the forms, and adds the scaled gradients to `.grad`.
- `graph` and `mixing` check that each row belongs to one example, and that no example affects another.

A parameter that no rule fits is *slow*: it gets one backward pass for each example.

In tensor names, B is the examples, S or K the rows of one example, I the inputs, O the outputs, M × N a
weight, D the width and V the vocabulary.
"""
