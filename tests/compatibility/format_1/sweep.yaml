search: grid
finalists: 2
final_cycles: 2
space:
  noise.sigma: [0.2, 0.6]
