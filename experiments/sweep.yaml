# wandb sweep experiments/sweep.yaml, then run the agent that it prints from the repository's root.
program: algorithms/pvp_td3.py
command: ["${env}", "${interpreter}", "${program}", "${args}"]
method: grid
metric: {name: return, goal: maximize}
parameters:
  track: {value: true}
  dataset: {value: toy-maze}
  seed: {values: [0, 1, 2]}
  alpha: {values: [0.0001, 0.001, 0.01]}
  plain: {values: [true, false]}
