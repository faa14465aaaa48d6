"""The probability that each label is wrong, from the comparison graph, the features and the raters."""
