"""The `code` reward, which takes a reply and a row with tests, and scores the reply's program.

`rows` reads the tests, `blocks` finds the solution in the reply, and `verifier` runs them. Asserts
run in a different sandbox from the solution, so that the solution cannot forge their verdict.
`harness`, `link`, `values` and `calls` run inside those sandboxes, so they may import only the
standard library and each other.
"""
