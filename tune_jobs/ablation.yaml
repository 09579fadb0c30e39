# Leave each feature out in turn. The features get half of the difficulty, as in the paper.
search: grid
finalists: 6
settings:
  measurer.mix: 0.5
  measurer.weights: [1, 1, 1, 1, 1]
space:
  measurer.without: [null, canny, hog, contrast, homogeneity, similarity]
