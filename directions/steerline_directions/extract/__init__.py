"""The steps that `pipeline` takes: activations, the maths, its checks and what is saved."""
