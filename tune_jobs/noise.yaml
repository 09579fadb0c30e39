# Exploration, and the smoothing of the target action.
search: optuna
trials: 48
asha: true
space:
  noise.theta: {loguniform: [0.05, 0.8]}
  noise.sigma: {loguniform: [0.05, 1]}
  noise.target: {uniform: [0, 0.4]}
  noise.target_clip: {uniform: [0.1, 1]}
