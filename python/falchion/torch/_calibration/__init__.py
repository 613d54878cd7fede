"""Chooses a model's codes and scales by what its layers compute on sample inputs.

text -> samples -> `lockstep` runs the model a block at a time -> `moments` of each layer's inputs -> `feedback`
rounds the layer onto its format's `grid` -> `scores` on the samples that were held out. `run` joins them.
"""
