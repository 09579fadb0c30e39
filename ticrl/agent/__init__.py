"""The Gymnasium environment, DDPG on RLlib, and the selection of the best actor."""
