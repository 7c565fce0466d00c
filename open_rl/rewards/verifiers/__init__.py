"""The built-in rewards, which are called verifiers.

A verifier takes one `Reply` and its dataset row, and gives a `Score`. `base` defines that
interface, and `registry` maps the names in a config to the classes.
"""
