"""The `math` reward, which takes a reply and a reference answer, and gives 0 or 1.

`spelling` normalises both texts, and `final_answer` finds the reply's answer. `verifier` then
compares the two, as plain numbers with units (`numbers`) or else as formulas (`expressions`).
"""
