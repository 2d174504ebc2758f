model: 1x8
variant: decoder
epsilon: 2
delta: 1e-4
batch_size: 5
steps: 8
log_every: 2
learning_rate: 2^-7
sampling: cyclic-poisson
bands: 2
execution: {device: cpu}
score: true
