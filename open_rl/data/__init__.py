"""From files and Hub datasets to tokenised tasks."""
