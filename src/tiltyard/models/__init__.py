"""Find a model's files, load it, choose which of its weights train, and save it.

Those four steps are `locate`, `load`, `trainable` and `saving`. `encoder` loads and saves a model such as BERT, and
`scratch` builds a new one for pretraining.

In this package a `model` is usually a `ModelRef`, which only names files. A `network` is the loaded torch module.
"""
