"""The paper's method, independent of any detector.

Shapes: B images, N proposals, D embedding width, S stages, K classes.
"""
