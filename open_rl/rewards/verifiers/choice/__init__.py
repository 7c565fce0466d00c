"""The `choice` reward, which takes a reply to a multiple-choice question and gives 0 or 1.

`verifier` finds the right option in the row, and `picks` finds the options that the reply picks.
`picks` uses `letters` to read picks such as "B", and `options` to read picks such as "Paris".
"""
