"""Training shots for the flow models: crops of real video, and synthetic scenes with ground-truth motion.

A sample is a function of its random generator, so changing the order of the draws here changes the training data.
"""
