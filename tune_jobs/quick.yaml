# Weights, rewards and noise together, in minutes on a laptop.
search: random
trials: 16
asha: true
settings:
  agent.cycles: 80
  agent.candidates: 5
space:
  measurer.draw: {integer: [0, 9999]}
  measurer.mix: {uniform: [0.5, 1]}
  reward.schedule: [paired, telescoping, linear, constant, cosine]
  noise.theta: {loguniform: [0.05, 0.8]}
  noise.sigma: {loguniform: [0.05, 1]}
  noise.target: {uniform: [0, 0.4]}
  noise.target_clip: {uniform: [0.1, 1]}
