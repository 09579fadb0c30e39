# The classifier's model and hyperparameters, starting from the defaults of `ticrl fit`.
search: optuna
minutes: 30
asha: true
finalists: 4
adapt: true
space:
  classifier.model: [timm/resnet18.tv_in1k, cnn-small]
  classifier.image_size: [128, 160, 224]
  classifier.epochs: [4, 8, 16]
  classifier.learning_rate: {loguniform: [3e-4, 5e-3]}
  classifier.optimizer: [adamw, muon]
  classifier.weight_decay: {loguniform: [0.005, 0.2]}
  classifier.augmentation: {uniform: [0, 1]}
  classifier.label_smoothing: {uniform: [0, 0.2]}
  classifier.teacher_weight: {uniform: [0.5, 1]}
  classifier.distillation_weight: {loguniform: [1, 40]}
  schedule: [agent, hold]
