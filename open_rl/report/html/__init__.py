"""This package takes run folders, and gives one self-contained HTML file that shows them.

The file holds an index, with the curves and the columns to filter rollouts by, and then one
compressed block of tokens for each step. The scripts in `assets/` draw the page from that data.
"""
