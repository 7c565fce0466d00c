"""What a step optimises, as parts that are chosen independently."""
