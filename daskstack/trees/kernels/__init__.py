"""The compiled kernels. All add the leaves in tree order, so their sums are bit-identical."""
