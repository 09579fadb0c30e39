# Dirichlet draws of the five features' weights, and the mix of the two ranks.
search: optuna
trials: 48
asha: true
space:
  measurer.draw: {integer: [0, 9999]}
  measurer.concentration: [0.3, 1, 3]
  measurer.mix: {uniform: [0.5, 1]}
