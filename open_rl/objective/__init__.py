"""What a step optimises, as parts that are chosen independently.

The package takes the `objective` section of the config. `advantages` turns the rewards of groups
into an advantage for each episode. `loss` turns those advantages and the policy's logprobs into a
loss for each token, by way of one of the `surrogates`. docs/objectives.md gives the formulas.
"""
