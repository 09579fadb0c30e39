# Each reward, with and without discounting.
search: grid
space:
  reward.schedule: [paired, telescoping, linear, constant, cosine]
  agent.gamma: [0.9, 0.99, 1]
