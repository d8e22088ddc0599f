"""The networks of the paper's ablations: MAT with some of its layers replaced."""
