# The sweep behind the shipped law `pythia`: private fine-tuning of one family, in about an hour of 2 cores.
# Its text was every fourth row of the training set of the E2E challenge (Novikova et al., 2017):
#   dp-sweeps prepare e2e.csv --public --prompt-column prompt --completion-column completion \
#       --tokenizer EleutherAI/pythia-14m --seq-len 96 --out data/public
# The training loss of such small batches is noisy, so fit it with `--eval-loss`.
data: data/public
models:
  - {pretrained: [EleutherAI/pythia-14m, EleutherAI/pythia-31m, EleutherAI/pythia-70m], lora: 8}
  - {pretrained: EleutherAI/pythia-14m, lora: [2, 32]}
  - {pretrained: EleutherAI/pythia-14m}
main_models: [EleutherAI/pythia-14m lora=8]
optimizer: adamw
bands: 8
noise_batch_ratios: [2^-10, 2^-8, 2^-6, 2^-4]
learning_rates: {low: 2^-9.5, high: 2^-3.5, trials: 3}
batch_size: 32
steps: 128
log_every: 16
eval_sequences: 210
schedule: {warmup_steps: 8, decay_steps: 320}
probes:
  - models: EleutherAI/pythia-14m
    noise_batch_ratios: [2^-10, 2^-8, 2^-6]
    learning_rates: {low: 2^-12.5, high: 2^-6.5, trials: 3}
  - models: [EleutherAI/pythia-14m lora=2, EleutherAI/pythia-14m lora=32]
    noise_batch_ratios: [2^-10, 2^-6]
  - models: EleutherAI/pythia-31m lora=8
    noise_batch_ratios: [2^-10, 2^-8, 2^-6, 2^-4]
    learning_rates: {low: 2^-9.5, high: 2^-3.5, trials: 2}
  - models: EleutherAI/pythia-70m lora=8
    noise_batch_ratios: [2^-10, 2^-8, 2^-6]
    learning_rates: {low: 2^-9.5, high: 2^-3.5, trials: 2}
  - {models: EleutherAI/pythia-14m lora=2, noise_batch_ratios: 2^-8, learning_rates: [2^-6.5, 2^-5.5]}
  - {models: EleutherAI/pythia-14m lora=32, noise_batch_ratios: 2^-8, learning_rates: [2^-8.5, 2^-7.5]}
  - {noise_batch_ratios: 2^-5, learning_rates: [2^-7.5, 2^-6.5]}
  - {models: EleutherAI/pythia-31m lora=8, noise_batch_ratios: 2^-5, learning_rates: 2^-6.5}
  - {batch_size: 128, steps: 64, noise_batch_ratios: [2^-10, 2^-8], learning_rates: [2^-7, 2^-6]}
  - {bands: 1, noise_batch_ratios: [2^-8, 2^-6], learning_rates: [2^-10, 2^-9, 2^-8]}
  - {bands: 32, noise_batch_ratios: 2^-7, learning_rates: [2^-6.5, 2^-5.5]}
